"""Does --hotwords mend rare words, and spare the rest?

    python bench/hotwords.py RUN NOVELS.arpa [--rows 200] [--half 1]

A rare word is one that Mini LibriSpeech's training transcripts lack. Each utterance of dev-clean-2
gets a list of its own rare words, and 100 from other utterances that it does not say. Half 0 of the
speakers chose the settings, and half 1 is for reporting.
"""

import argparse
import random
from collections import Counter

import jiwer
from common import corpus_file, emissions, halves, sample, table

import lm
from decode import beam_search
from extras.ngrams.hotwords import Boosted
from text import Normalizer


def words_of(manifest):
    rows = sample(corpus_file(manifest), 10**6)
    return {word for row in rows for word in Normalizer()(row.text).split()}


def tally(reference, said, listed):
    """Words and errors, by whether the word is listed. An insertion goes by the inserted word."""
    counts, result = Counter(), jiwer.process_words(reference, said)
    for chunk in result.alignments[0]:
        words = result.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
        counts.update(("words", word in listed) for word in words)
        if chunk.type == "insert":
            words = result.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
        if chunk.type != "equal":
            counts.update(("errors", word in listed) for word in words)
    return counts


def line(utterances, spellings, model, is_boosted):
    counts = Counter()
    for text, log_probs, listed in utterances:
        phrases = listed if is_boosted else frozenset()
        scorer = model and lm.Fusion(model, 0.5, 1.5, hotwords=phrases)
        scorer = Boosted(phrases, scorer) if phrases else scorer
        counts += tally(text, beam_search(log_probs, spellings, 16, scorer, False)[0].text, listed)
    rare, rest = ([counts[kind, x] for kind in ("errors", "words")] for x in (True, False))
    names = ("3-gram" if model else "None"), ("With" if is_boosted else "Without")
    return *names, "{} of {}".format(*rare), f"{100 * rest[0] / rest[1]:.2f}"


def listed_utterances(run, count, half):
    rare = words_of("librispeech/dev-clean-2.jsonl") - words_of("librispeech/train-clean-5.jsonl")
    rows = sample(corpus_file("librispeech/dev-clean-2.jsonl"), count)
    tokenizer, heard = emissions(run, rows)
    utterances, rng = [], random.Random(0)
    for text, log_probs in halves(rows, heard)[half]:
        others = rng.sample(sorted(rare - set(text.split())), 100)
        utterances.append((text, log_probs, frozenset(rare & set(text.split()) | set(others))))
    return utterances, tokenizer.spellings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("arpa")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--half", type=int, choices=(0, 1), default=1)
    args = parser.parse_args()
    found = listed_utterances(args.run, args.rows, args.half)
    cases = [(model, x) for model in (None, lm.load(args.arpa)) for x in (False, True)]
    header = ["LM", "Hotwords", "Errors on rare words", "WER on the rest, %"]
    table(header, (line(*found, *case) for case in cases))
