"""What `decode.py` says of a corpus: its error rates, how sure they are, and the worst rows."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jiwer
import numpy as np

from console import UserError, printable, warn
from corpus import manifest
from corpus.index import Index, open_index
from corpus.manifest import Row
from corpus.selection import Selection, everything
from text import Tokenizer, split_words

_RESAMPLINGS, _CONFUSIONS, _WORST, _COLUMNS = 1000, 8, 3, 94
_SHOWN_STRETCHES = 2  # of an utterance that takes many lines
_NOTHING = "*"


class Said(NamedTuple):
    row: Row
    reference: str  # normalised
    hypothesis: str
    nbest: Sequence[tuple[str, float]] = ()
    problem: str = ""


def rows_to_score(args: Namespace) -> Selection:
    index = open_index([args.manifest], args.data_root)
    for output in filter(None, [args.output, args.plot]):
        manifest.check_output(output, [args.manifest, args.run, args.lm or "", *index.sources])
    if not args.row:
        return everything(index)
    if args.row > len(index):
        raise UserError(f"--row cannot be {args.row}: {args.manifest} has {len(index):,} rows.")
    return Selection(index, np.array([args.row - 1]))


def warn_of_unknown(tokenizer: Tokenizer, characters: dict[str, int]) -> None:
    if unknown := tokenizer.unknown(characters):
        warn(
            f"the model cannot write {' '.join(unknown[:60])}, which its first training text did "
            "not have. They stay in the references, as errors. To add them, train with --init."
        )


def utterances(
    index: Index, tokenizer: Tokenizer, hypotheses: Mapping[int, Sequence[tuple[str, float]]],
    problems: dict[int, str],
) -> list[Said]:  # fmt: skip
    """In the manifest's order."""
    said = []
    for number, nbest in sorted(hypotheses.items()):
        row = index[number]
        reference = tokenizer.normalize(row.text)
        said.append(Said(row, reference, nbest[0][0], nbest, problems.get(number, "")))
    return said


def interval(errors: list[int], sizes: list[int]) -> list[float]:
    """Where 95% of the rates lie when the utterances are drawn again (Bisani and Ney, 2004)."""
    kinds, counts = np.unique([errors, sizes], axis=1, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(errors), counts / len(errors), _RESAMPLINGS)
    return np.quantile(draws @ kinds[0] / (draws @ kinds[1]).clip(1), [0.025, 0.975]).tolist()


def _aligned(said: Said, by_character: bool) -> jiwer.WordOutput:
    split = split_words if by_character else str.split
    return jiwer.process_words(" ".join(split(said.reference)), " ".join(split(said.hypothesis)))


def _confusions(aligned: jiwer.WordOutput) -> Iterator[tuple[str, str]]:
    """Each word that was said and what was written for it. jiwer gives whole runs of them."""
    substituted, inserted, deleted = jiwer.collect_error_counts(aligned)
    for (old, new), count in substituted.items():
        yield from zip(old.split() * count, new.split() * count, strict=True)
    for words, count in deleted.items():
        yield from ((word, _NOTHING) for word in words.split() * count)
    for words, count in inserted.items():
        yield from ((_NOTHING, word) for word in words.split() * count)


def _side_by_side(aligned: jiwer.WordOutput) -> list[str]:
    """The first stretches with an error: reference, hypothesis, and S, D or I under each error."""
    picture = jiwer.visualize_alignment(aligned, show_measures=False, line_width=_COLUMNS)
    stretches = [each.splitlines() for each in picture.split("\n\n")[1:]]
    wrong = [lines for lines in stretches if lines and lines[-1].strip()]
    shown = [f"  {line}" for lines in wrong[:_SHOWN_STRETCHES] for line in lines]
    return shown + ["  ..."] if len(wrong) > _SHOWN_STRETCHES else shown


def describe(said: list[Said], by_character: bool) -> list[float]:
    """Print the report, and return the interval of the rate that it counts."""
    confusions: Counter[tuple[str, str]] = Counter()
    errors, sizes = [], []
    for each in said:
        aligned = _aligned(each, by_character)
        confusions.update(_confusions(aligned))
        errors.append(aligned.substitutions + aligned.deletions + aligned.insertions)
        sizes.append(len(aligned.references[0]))
    low, high = interval(errors, sizes)
    lines = [
        f"95% interval: {low:.2%} to {high:.2%} of the {'characters' if by_character else 'words'}"
    ]
    if confusions:
        common = confusions.most_common(_CONFUSIONS)
        listed = (f"{old} > {new} ({count})" for (old, new), count in common)
        lines.append(f"commonest errors: {', '.join(listed)}")
    for place in np.argsort(-np.array(errors), kind="stable")[:_WORST]:
        if errors[place]:
            lines.append(said[place].row.named(f"has {errors[place]} of {sizes[place]} wrong"))
            lines += _side_by_side(_aligned(said[place], by_character))
    print("\n".join(printable(line.rstrip()) for line in lines))
    return [low, high]


def _written(said: Said, with_nbest: bool) -> dict[str, Any]:
    fields = said.row.fields() | {"pred_text": said.hypothesis}
    if with_nbest:
        fields["nbest"] = [{"text": text, "score": score} for text, score in said.nbest]
    return fields


def conclude(args: Namespace, said: list[Said], result: dict[str, Any], by_character: bool) -> None:
    """Write --output, and print the report. Its last line is `result`, with what is added here."""
    bad = [each for each in said if each.problem]
    for each in bad:
        warn(each.row.named(each.problem) + ".")
    if len(bad) == len(said) and not any(each.hypothesis for each in said):
        raise UserError(f"no row of {args.manifest} could be read. Check it, and --data-root.")
    if args.output:
        manifest.write(args.output, (_written(each, bool(args.nbest)) for each in said))
    rates = [f"WER {result['wer']:.2%}", f"CER {result['cer']:.2%}"]
    print(
        f"{'  '.join(rates[::-1] if by_character else rates)}  ({result['substitutions']} "
        f"substitutions, {result['deletions']} deletions and {result['insertions']} insertions in "
        f"{result['words']} words)"
    )
    result |= {"bad_rows": len(bad), "interval": describe(said, by_character)}
    if args.tune:
        print(
            f"best here: --lm-weight {result['lm_weight']:g} --word-bonus {result['word_bonus']:g}"
        )
    print(json.dumps(result))
