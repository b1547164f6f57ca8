"""What `decode.py` does beyond one score: --tune, --by, --against and --plot."""

import json
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

import decode
from console import UserError, nearest, printable
from decode import Recogniser
from harness import comparison, scoring
from harness.scoring import Counting, Inferred, Result, infer_batches, score, total
from harness.seen import Seen
from manifest import Selection
from processes import WORLD_SIZE

_TUNING_HOURS = 3  # of audio, for which --tune keeps the model's output in memory
_LISTED = 40


class ReportOptions:
    """It is made before the model runs, so that a mistake in its flags costs no waiting."""

    def __init__(
        self, args: Namespace, rows: Selection, recogniser: Recogniser, counting: Counting
    ) -> None:
        self._args, self._rows, self._counting = args, rows, counting
        normalize, rescores = counting.normalize, args.mode in ("attention", "transducer")
        too_long = rows.where(rows.column("duration") > scoring.LONGEST_SECONDS)
        for row in too_long if rescores and recogniser.beam else ():
            problem = f"is over the {scoring.LONGEST_SECONDS} s that a second head can rescore"
            raise UserError(f"{row.named(problem)}. Use --mode ctc, or transcribe.py.")
        if args.by and not any(args.by in row.fields() for row in rows):
            known = {name: None for row in rows.sample(100) for name in row.fields()}
            raise UserError(f"no row has a column {args.by}. {nearest(args.by, known)}")
        self._theirs = comparison.hypotheses(args.against, rows, normalize) if args.against else []
        self.lm: Any = None
        if args.lm:
            from extras.ngrams import fusion

            self.lm = fusion.load(args.lm)
            texts = (normalize(row.text) for row in rows.sample(10_000))
            self.lm.report_unknown(texts, args.manifest[0])

    def tune(self, recogniser: Recogniser) -> tuple[Recogniser, Iterable[Inferred]]:
        """With the LM's weights that make the fewest errors here, and the batches to score."""
        from extras.ngrams import fusion, tuning

        rows = tuning.some_of(self._rows, _TUNING_HOURS * WORLD_SIZE)
        kept = list(infer_batches(recogniser.trained, rows))

        def error_rate(weights: fusion.Weights) -> float:
            results = score(kept, tuning.weighted(recogniser, weights), counting=self._counting)
            return total(results).wer

        weights = tuning.lowest(error_rate, self._args.lexicon)
        is_all = len(rows.ids) == len(self._rows.ids)
        batches = kept if is_all else infer_batches(recogniser.trained, self._rows)
        return tuning.weighted(recogniser, weights), batches

    def report(self, results: list[Result], recogniser: Recogniser, seen: Seen) -> dict[str, Any]:
        """Print the lines that follow the usual report. Return their figures."""
        args, scorer = self._args, cast(Any, recogniser.scorer)
        figures: dict[str, Any] = scorer.weights._asdict() if args.lm else {}
        lines: list[str] = []
        if recogniser.mode == "published":
            texts = [" ".join(each.row.text.split()) for each in results]
            written = [each.hypotheses[0].display_text for each in results]
            figures["raw_wer"] = decode.count_errors(texts, written).wer
            lines.append(f"raw WER {figures['raw_wer']:.2%}, with capitals and punctuation counted")
        if args.plot:
            from extras import pictures

            pictures.draw_search(args.plot, results[0].row, results[0].reference, recogniser)
        pairs = zip(results, self._theirs, strict=False)
        theirs = [
            self._counting.scored(each, text)._replace(hypotheses=[text]) for each, text in pairs
        ]
        if args.by:
            figures["by"] = _by_value(results, theirs, args.by)
            lines += _table(figures["by"], args.by)
        if args.against:
            more, shown = comparison.compared(results, theirs, seen, args.against)
            figures, lines = figures | more, lines + shown
        if args.tune:
            lines.append(f"best here: {scorer.weights}")
        for line in lines:
            print(printable(line.rstrip()))
        return figures


def _by_value(
    results: list[Result], theirs: list[Result], column: str
) -> dict[str, dict[str, Any]]:
    groups: dict[str, list[int]] = defaultdict(list)
    for place, each in enumerate(results):
        value = each.row.fields().get(column)
        name = "" if value is None else value if isinstance(value, str) else json.dumps(value)
        groups[name].append(place)
    by: dict[str, dict[str, Any]] = {}
    for name, places in sorted(groups.items()):
        errors = total(ours := [results[place] for place in places])
        by[name] = {"wer": errors.wer, "cer": errors.cer, "utterances": errors.utterances}
        if theirs:
            by[name] |= comparison.difference(ours, [theirs[place] for place in places])
    return by


def _table(by: dict[str, dict[str, Any]], column: str) -> Iterator[str]:
    is_compared = any("difference" in each for each in by.values())
    more = "  difference, and its interval" if is_compared else ""
    yield f"{'WER':>8} {'CER':>8} {'count':>7}{more}  {column}"
    for name in sorted(by, key=lambda name: by[name]["wer"], reverse=True)[:_LISTED]:
        figures = "{wer:8.2%} {cer:8.2%} {utterances:7,}".format(**by[name])
        if is_compared:
            points = 100 * np.array([by[name]["difference"], *by[name]["difference_interval"]])
            figures += "  {:+8.2f}  {:+7.2f} to {:+7.2f}".format(*points)
        yield f"{figures}  {' '.join(name.split())[:60] or '(none)'}"
    if len(by) > _LISTED:
        yield f"and {len(by) - _LISTED:,} with fewer errors, which are in the JSON below"
