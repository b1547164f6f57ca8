"""Beam search's WER and speed, beside pyctcdecode with KenLM and torchaudio's flashlight decoder.

    python bench/decode.py [--every 12] [--run facebook/wav2vec2-base-960h]

All get the same emissions, 3-gram LM and beam, on one thread. Each decoder's weights are chosen at
beam 16 on other speakers. Uncertain emissions are the same with their logits divided by 2.5.
"""

import argparse
import contextlib
import importlib.util
import itertools
import logging
import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import corpus_file, machine, table

import audio
import checkpoint
import lm
from corpus.index import open_index
from decode import Scores, beam_search, count_errors

WEIGHTS = list(itertools.product((0.25, 0.5), (0.75, 1.5, 3)))


def ours(spellings, arpa, beam, weight, bonus):
    lm._opened.cache_clear()  # nothing is remembered from an earlier pass
    fusion = lm.Fusion(lm.load(arpa), weight, bonus)
    return lambda log_probs: beam_search(log_probs, spellings, beam, fusion)[0].text


def pyctcdecode(spellings, arpa, beam, weight, bonus):
    from pyctcdecode import build_ctcdecoder

    labels = ["", *(each or chr(0xE000 + n) for n, each in enumerate(spellings[1:]))]
    decoder = build_ctcdecoder(labels, str(arpa), alpha=weight, beta=bonus)
    return lambda log_probs: decoder.decode(log_probs, beam)


def flashlight(spellings, arpa, beam, weight, bonus):
    from torchaudio.models.decoder import ctc_decoder

    tokens = ["-", *(each.replace(" ", "|") or f"<{n}>" for n, each in enumerate(spellings[1:]))]
    words = [words[0].decode() for words, _, _ in lm.arpa._ngrams(arpa) if len(words) == 1]
    lexicon = arpa.with_suffix(".lexicon")
    lexicon.write_text("".join(f"{w} {' '.join(w)} |\n" for w in words if set(w) <= set(tokens)))
    decoder = ctc_decoder(
        str(lexicon),
        tokens,
        str(arpa),
        beam_size=beam,
        lm_weight=weight * math.log(10),
        word_score=bonus,
    )
    return lambda log_probs: " ".join(decoder(torch.from_numpy(log_probs)[None])[0][0].words)


def measure(decoder, utterances):
    """The WER, and times real time."""
    references, emissions, seconds = zip(*utterances, strict=True)
    began = time.process_time()
    said = [" ".join(decoder(each).split()) for each in emissions]
    speed = sum(seconds) / (time.process_time() - began)
    return Scores(count_errors(list(references), said)).wer, speed


def emissions(run, every):
    """The utterances of every other speaker to choose weights on, and the rest to report on."""
    model, tokenizer, *_ = checkpoint.trained(run, torch.device("cpu"))
    index = open_index([corpus_file("librispeech/dev-clean-2.jsonl")])
    speakers = sorted({index[row].speaker for row in range(len(index))})
    halves = [], []
    for row in map(index.__getitem__, range(0, len(index), every)):
        wave = audio.read(row.clip)
        log_probs = model.hear(wave[None], torch.tensor([len(wave)])).log_probs[0].numpy()
        halves[speakers.index(row.speaker) % 2].append(
            (tokenizer.normalize(row.text), log_probs, row.duration)
        )
    return tokenizer.spellings, halves


def flattened(utterances, temperature):
    return [
        (text, torch.tensor(x / temperature).log_softmax(-1).numpy(), s)
        for text, x, s in utterances
    ]


def lines(spellings, halves, arpa):
    decoders = [
        ours,
        *(each for each in (pyctcdecode, flashlight) if importlib.util.find_spec(each.__name__)),
    ]
    for name, temperature in ("confident", 1), ("uncertain", 2.5):
        choosing, reported = (flattened(half, temperature) for half in halves)
        for make in decoders:
            weights = min(
                WEIGHTS, key=lambda w: measure(make(spellings, arpa, 16, *w), choosing[::2])[0]
            )
            figures = (
                measure(make(spellings, arpa, beam, *weights), reported) for beam in (16, 100)
            )
            cells = [
                cell for wer, speed in figures for cell in (f"{100 * wer:.2f}", f"{speed:,.0f}")
            ]
            yield [
                name,
                make.__name__.replace("ours", "plainasr"),
                "{}, {}".format(*weights),
                *cells,
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", default="facebook/wav2vec2-base-960h", help="a character model")
    parser.add_argument("--every", type=int, default=12, help="take one utterance in so many")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    spellings, halves = emissions(args.run, args.every)
    torch.set_num_threads(1)
    wer, _ = measure(
        lambda x: "".join(spellings[t] for t, _ in itertools.groupby(np.argmax(x, 1))), halves[1]
    )
    words = sum(len(text.split()) for text, _, _ in halves[1])
    print(f"{len(halves[1])} utterances, {words:,} words, greedy WER {wer:.2%}; {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        arpa = Path(folder, "lm.arpa")
        with contextlib.redirect_stdout(sys.stderr):
            lm.main(["train", str(corpus_file("librispeech/lm_sentences.txt")), str(arpa)])
        header = [
            "Emissions",
            "Decoder",
            "Weight, bonus",
            "WER at 16, %",
            "Speed",
            "WER at 100, %",
            "Speed",
        ]
        table(header, lines(spellings, halves, arpa))


if __name__ == "__main__":
    main()
