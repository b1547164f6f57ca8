"""Does confidence tell right words from wrong? The area under the ROC curve, with greedy search.

    python bench/confidence.py RUN [--rows 200]

Beside ours is the usual measure, the mean of each token's highest probability. The second table
shows what --min-confidence keeps, taking each utterance as a row.
"""

import argparse
from itertools import groupby

import jiwer
import numpy as np
from common import corpus_file, emissions, sample, table

from decode import Scores, count_errors
from extras.recordings.align import align


def greedy_words(log_probs, spellings):
    """Each word, with the mean of its peaks."""
    words = [("", [])]
    for token, frames in groupby(log_probs, np.argmax):
        if spellings[token].startswith(" "):
            words.append(("", []))
        if letters := spellings[token].strip():
            peak = np.exp(max(frame[token] for frame in frames))
            words[-1] = words[-1][0] + letters, [*words[-1][1], peak]
    return [(word, np.mean(peaks)) for word, peaks in words if word]


def are_right(reference, said):
    right = np.zeros(len(said.split()), bool)
    for chunk in jiwer.process_words(reference, said).alignments[0]:
        right[chunk.hyp_start_idx : chunk.hyp_end_idx] = chunk.type == "equal"
    return right


def area(scores, right):
    """The chance that a right word scores above a wrong one."""
    differences = np.array(scores)[right][:, None] - np.array(scores)[~right]
    return f"{(np.sign(differences).mean() + 1) / 2:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--rows", type=int, default=200)
    args = parser.parse_args()
    rows = sample(corpus_file("librispeech/dev-clean-2.jsonl"), args.rows)
    tokenizer, heard = emissions(args.run, rows)
    right, peaks, ours, utterances = [], [], [], []
    for row, log_probs in zip(rows, heard, strict=True):
        words = greedy_words(log_probs, tokenizer.spellings)
        reference, said = tokenizer.normalize(row.text), " ".join(word for word, _ in words)
        timed = align([(0, log_probs)], row.duration / len(log_probs), said, tokenizer)
        right += are_right(reference, said).tolist()
        peaks += [peak for _, peak in words]
        ours += [word.confidence for word in timed]
        utterances.append((reference, said, min((word.confidence for word in timed), default=0)))
    right = np.array(right)
    figures = [len(right), (~right).sum(), area(peaks, right), area(ours, right)]
    table(["Words", "Wrong", "Mean of the peaks", "plainasr"], [figures])
    lines = []
    for least in 0, 0.5, 0.7, 0.9:
        if kept := [each[:2] for each in utterances if each[2] >= least]:
            scores = Scores(count_errors(*map(list, zip(*kept, strict=True))))
            lines.append([least, len(kept), f"{100 * scores.wer:.2f}"])
    table(["--min-confidence", "Rows kept", "Their WER, %"], lines)


if __name__ == "__main__":
    main()
