"""What `decode.py` says of a corpus: its error rates, how sure they are, and the worst rows."""

import json
import math
import os
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jiwer
import numpy as np

from console import UserError, nearest, printable, say, warn
from corpus import comparison, lineage, manifest
from corpus.index import Index, open_index
from corpus.manifest import Row
from corpus.selection import Selection, everything
from runtime import outputs
from text import Normalizer, Tokenizer, is_unspaced, scored_characters

_CONFUSIONS, _WORST, _COLUMNS = 8, 3, 94
_LISTED = 10  # lines of any one kind, where --output or the JSON has them all
_LISTED_IN_TRAINING = 200  # unlikely transcripts, where finding them is the purpose
_SHOWN_STRETCHES = 2  # of an utterance that takes many lines
_NOTHING = "*"
_NO_FIT = 1e9  # the loss of a text with more tokens than frames, as JSON has no infinity

_Count = Callable[[list[str], list[str]], Counter[str]]  # decode.count_errors


class Said(NamedTuple):
    row: Row
    reference: str  # normalised
    nbest: Sequence[tuple[str, float]]
    counts: Counter[str]
    problem: str
    loss: float | None  # for a second: infinite if the text cannot fit, and None if not known

    @property
    def hypothesis(self) -> str:
        return self.nbest[0][0]


def rows_to_score(args: Namespace) -> Selection:
    index = open_index([args.manifest], args.data_root, args.tier or ())
    inputs = [args.manifest, args.run, args.lm or "", args.against or "", *index.sources]
    inputs += [args.hotwords] if args.hotwords else []
    if args.output:
        outputs.check(args.output, outputs.SCORED_ROWS, inputs)
    if args.plot:
        outputs.check(args.plot, outputs.picture("a search"), inputs)
    outputs.check_apart(args.output, args.plot)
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


def say_tags(index: Index, normalize: Normalizer) -> None:
    if count := sum(count for bracket, count in index.tags.items() if normalize.is_tag(bracket)):
        say(f"tags     {count:,} in brackets, such as [noise] or <unk>, are left out of the text")


def _tally(counts: Counter[str], by_character: bool) -> tuple[int, int]:
    """The errors, and the size of the reference."""
    if by_character:
        return counts["character_errors"], counts["characters"]
    return counts["substitutions"] + counts["deletions"] + counts["insertions"], counts["words"]


def _rates(counts: Counter[str]) -> dict[str, Any]:
    (errors, words), (misspelt, characters) = _tally(counts, False), _tally(counts, True)
    wer, cer = errors / max(words, 1), misspelt / max(characters, 1)
    return {"wer": wer, "cer": cer, "utterances": counts["utterances"]}


def _aligned(said: Said, by_character: bool) -> jiwer.WordOutput:
    texts = [said.reference, said.hypothesis]
    if by_character:
        texts = [" ".join(scored_characters(text).replace(" ", "␣")) for text in texts]
    return jiwer.process_words(texts[0], texts[1])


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


def _error_lines(said: list[Said], by_character: bool) -> Iterator[str]:
    def errors(each: Said) -> int:
        return _tally(each.counts, by_character)[0]

    wrong = list(filter(errors, said))
    confusions = Counter(
        pair for each in wrong for pair in _confusions(_aligned(each, by_character))
    )
    if confusions:
        common = confusions.most_common(_CONFUSIONS)
        yield "commonest errors: " + ", ".join(f"{old} > {new} ({n})" for (old, new), n in common)
    for each in sorted(wrong, key=errors, reverse=True)[:_WORST]:
        yield each.row.named("has {} of {} wrong".format(*_tally(each.counts, by_character)))
        yield from _side_by_side(_aligned(each, by_character))


def _is_trained_on(run: str, corpus: str) -> bool:
    folder = lineage.folder_of(run)
    with suppress(ValueError, OSError, AttributeError, TypeError):
        names = json.loads((folder / "config.json").read_bytes()).get("train", ())
        return any(os.path.samefile(name, corpus) for name in names)
    return False


def _least_likely_lines(said: list[Said], most: int) -> Iterator[str]:
    """A wrong transcript is unlikely even to a model that has trained on it."""
    known = [(each.loss, each) for each in said if each.loss is not None]
    known.sort(key=lambda pair: pair[0], reverse=True)
    if count := min(len(known) // 10, most):
        yield "least likely transcripts, by their loss for a second (--output has every row's):"
    for loss, each in known[:count]:
        texts = f"{each.reference[:50]!r}, heard as {each.hypothesis[:50]!r}"
        yield f"  {loss:6.2f}  {each.row.named(texts)}"


def _value(row: Row, column: str) -> str:
    value = row.fields().get(column)
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def _check_column(rows: Selection, column: str, name: str) -> None:
    if not any(column in row.fields() for row in rows):
        known = {each: None for row in rows.sample(100) for each in row.fields()}
        raise UserError(f"{name} has no column {column}. {nearest(column, known)}")


def _by_value(said: list[Said], column: str) -> dict[str, dict[str, Any]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for each in said:
        counts[_value(each.row, column)].update(each.counts)
    return {value: _rates(counts[value]) for value in sorted(counts)}


def _table_lines(by: dict[str, dict[str, Any]], column: str, leading: str) -> Iterator[str]:
    yield f"{'WER':>8} {'CER':>8} {'rows':>7}  {column}"
    worst_first = sorted(by.items(), key=lambda pair: pair[1][leading], reverse=True)
    for value, rates in worst_first[: 4 * _LISTED]:
        figures = "{wer:8.2%} {cer:8.2%} {utterances:7,}".format(**rates)
        yield f"{figures}  {' '.join(value.split())[:60] or '(none)'}"
    if len(by) > 4 * _LISTED:
        yield f"and {len(by) - 4 * _LISTED:,} with fewer errors, which are in the JSON below"


class Report:
    """It is made before the model runs, so that a mistake in its flags costs no waiting."""

    def __init__(
        self, args: Namespace, rows: Selection, normalize: Normalizer, count: _Count
    ) -> None:
        self._args, self._index, self._normalize, self._count = args, rows.index, normalize, count
        self._by_character = is_unspaced(rows.index.characters)
        say_tags(rows.index, normalize)
        if args.by:
            _check_column(rows, args.by, args.manifest)
        self._theirs = comparison.hypotheses(args.against, rows, normalize) if args.against else []

    def _written(self, said: Said) -> dict[str, Any]:
        fields = said.row.fields()
        fields.pop("nbest", None)  # an earlier search's, if the manifest is itself an --output
        fields["pred_text"] = said.hypothesis
        fields["errors"] = _tally(said.counts, self._by_character)[0]
        fields["loss"] = _NO_FIT if said.loss == math.inf else said.loss
        if self._args.nbest:
            fields["nbest"] = [{"text": text, "score": score} for text, score in said.nbest]
        return fields

    def _name_bad_rows(self, said: list[Said]) -> int:
        bad = [each for each in said if each.problem]
        for each in bad[:_LISTED]:
            warn(each.row.named(each.problem) + ".")
        if len(bad) > _LISTED:
            warn(f"{len(bad) - _LISTED:,} more rows have problems. See: prepare.py check")
        if len(bad) == len(said) and not any(each.hypothesis for each in said):
            raise UserError(
                f"no row of {self._args.manifest} could be read. Check it, and --data-root."
            )
        return len(bad)

    def _lines(self, said: list[Said], result: dict[str, Any]) -> Iterator[str]:
        """The report, whose figures are added to `result` as it goes."""
        args, by_character = self._args, self._by_character
        rates = [f"WER {result['wer']:.2%}", f"CER {result['cer']:.2%}"]
        yield (
            f"{'  '.join(rates[::-1] if by_character else rates)}  ({result['substitutions']} "
            f"substitutions, {result['deletions']} deletions and {result['insertions']} insertions "
            f"in {result['words']} words)"
        )
        errors, sizes = np.array([_tally(each.counts, by_character) for each in said]).T
        low, high = result["interval"] = comparison.interval(errors, sizes)
        unit = "characters" if by_character else "words"
        yield f"95% interval: {low:.2%} to {high:.2%} of the {unit}"
        yield from _error_lines(said, by_character)
        if is_trained_on := _is_trained_on(args.run, args.manifest):
            yield "the model trained on this corpus, so these rates say nothing of new speech."
        yield from _least_likely_lines(said, _LISTED_IN_TRAINING if is_trained_on else _LISTED)
        if args.by:
            result["by"] = _by_value(said, args.by)
            yield from _table_lines(result["by"], args.by, "cer" if by_character else "wer")
        if args.against:
            pairs = zip(said, self._theirs, strict=True)
            counts = (self._count([each.reference], [theirs]) for each, theirs in pairs)
            changes = errors - np.array([_tally(each, by_character)[0] for each in counts])
            result["difference"] = float(changes.sum() / max(sizes.sum(), 1))
            result["difference_interval"] = comparison.paired_interval(changes, sizes)
            yield from self._difference_lines(said, changes, result)
        if args.tune:
            yield "best here: --lm-weight {lm_weight:g} --word-bonus {word_bonus:g}".format(
                **result
            )

    def _difference_lines(
        self, said: list[Said], changes: np.ndarray, result: dict[str, Any]
    ) -> Iterator[str]:
        (low, high), rate = result["difference_interval"], "cer" if self._by_character else "wer"
        yield (
            f"against {self._args.against}, with {rate.upper()} "
            f"{result[rate] - result['difference']:.2%}: {100 * result['difference']:+.2f} points, "
            f"with a 95% interval of {100 * low:+.2f} to {100 * high:+.2f}. "
            f"{comparison.verdict(changes, low, high)}"
        )
        for place in np.argsort(-abs(changes), kind="stable")[:_WORST]:
            each, change = said[place], changes[place]
            if change:
                yield each.row.named(f"has {abs(change)} {'more' if change > 0 else 'fewer'} wrong")
                yield f"  ref:   {each.reference[:_COLUMNS]}"
                yield f"  this:  {each.hypothesis[:_COLUMNS]}"
                yield f"  other: {self._theirs[place][:_COLUMNS]}"

    def conclude(
        self, result: dict[str, Any], hypotheses: Mapping[int, Sequence[tuple[str, float]]],
        problems: dict[int, str], losses: dict[int, float],
    ) -> None:  # fmt: skip
        """Write --output, and print the report. Its last line is `result`, with what is added."""
        said = []
        for number, nbest in sorted(hypotheses.items()):
            row = self._index[number]
            reference = self._normalize(row.text)
            counts = self._count([reference], [nbest[0][0]])
            problem, loss = problems.get(number, ""), losses.get(number)
            said.append(Said(row, reference, nbest, counts, problem, loss))
        result["bad_rows"] = self._name_bad_rows(said)
        if self._args.output:
            manifest.write(self._args.output, map(self._written, said))
        for line in self._lines(said, result):
            print(printable(line.rstrip()))
        print(json.dumps(result))
