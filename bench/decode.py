"""Beam search's WER and time, beside pyctcdecode with KenLM.

    python bench/decode.py NOVELS.arpa STRONG_RUN WEAK_RUN [--rows 200] [--half 1]

Both get the same emissions of dev-clean-2, LM, weights and beam, on one thread. Noisy speech is
heard by the weak model, with white noise 20 dB under it. Half 0 of the speakers chose our pruning,
and half 1 is for reporting.
"""

import argparse
import itertools
import logging
import time

import torch
from common import corpus_file, machine, sample, table
from pyctcdecode import build_ctcdecoder

import audio
import decode
from config import BONUS_PER_WEIGHT
from extras.ngrams import fast_search as fast
from extras.ngrams import fusion
from harness.loading import load
from text import Normalizer


def emissions(recogniser, rows, snr, half):
    """Texts and log-probabilities for every other speaker, with white noise `snr` dB under them."""
    torch.manual_seed(0)
    speakers = sorted({row.speaker for row in rows})[half::2]
    for row in rows:
        wave = audio.read(row.clip)
        if snr:
            wave = wave + torch.randn_like(wave) * wave.std() * 10 ** (-snr / 20)
        if row.speaker in speakers:
            output = recogniser.model.infer(wave[None], torch.tensor([len(wave)]))
            yield Normalizer()(row.text), output.log_probs[0].numpy()


def ours(spellings, arpa, weight):
    def at(beam):
        fusion._opened.cache_clear()  # nothing is remembered from an earlier pass
        scorer = fusion.Fusion(fusion.load(arpa), fusion.Weights(weight, BONUS_PER_WEIGHT * weight))
        return lambda output: fast.best_text(output, spellings, beam, scorer)[0].text

    return at


def peer(spellings, arpa, weight):
    """Its labels must all differ, so a token that writes nothing gets a private character."""
    has_pieces, labels = any(len(each) > 1 for each in spellings), [""]
    for token, spelling in enumerate(spellings[1:]):
        label = spelling.replace(" ", "▁") if has_pieces else spelling
        labels.append(chr(0xE000 + token) if label in labels else label)
    decoder = build_ctcdecoder(labels, arpa, alpha=weight, beta=BONUS_PER_WEIGHT * weight)
    return lambda beam: lambda log_probs: decoder.decode(log_probs, beam)


def greedily(log_probs, spellings):
    return "".join(spellings[token] for token, _ in itertools.groupby(log_probs.argmax(1)))


def measured(decoder, utterances):
    began = time.process_time()
    said = [" ".join(decoder(log_probs).split()) for _, log_probs in utterances]
    seconds = time.process_time() - began
    wer = decode.count_errors([text for text, _ in utterances], said).wer
    return f"{100 * wer:.2f}", f"{seconds:.2f}"


def lines(args):
    rows = sample(corpus_file("librispeech/dev-clean-2.jsonl"), args.rows)
    cases = [("Strong", args.strong, 0), ("Weak", args.weak, 0), ("Noisy", args.weak, 20)]
    for name, run, snr in cases:
        recogniser = load(run, device="cpu").recogniser
        utterances = list(emissions(recogniser, rows, snr, args.half))
        spellings = recogniser.tokenizer.spellings
        greedy, _ = measured(lambda x, spellings=spellings: greedily(x, spellings), utterances)
        words = sum(len(text.split()) for text, _ in utterances)
        for decoder, make in ("plainasr", ours), ("pyctcdecode", peer):
            at = make(spellings, args.arpa, args.weight)
            figures = (cell for beam in (16, 100) for cell in measured(at(beam), utterances))
            yield name, words, greedy, decoder, *figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for positional in "arpa", "strong", "weak":
        parser.add_argument(positional)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--half", type=int, choices=(0, 1), default=1)
    parser.add_argument("--weight", type=float, default=0.5, help="the LM's")
    logging.disable(logging.WARNING)
    print(machine())
    header = ["Emissions", "Words", "Greedy WER, %", "Decoder"]
    table(
        [*header, "WER at 16, %", "Seconds", "WER at 100, %", "Seconds"], lines(parser.parse_args())
    )
