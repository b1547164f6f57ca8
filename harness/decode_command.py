"""`decode.py` as a command: score a model on a manifest."""

import json
import math
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

import manifest
import outputs
from console import UserError, escaped, say, warn
from decode import beam_search
from harness import ranks
from harness.corpus import open_corpus
from harness.flags import decode_flags
from harness.loading import load_by_flags
from harness.report import print_report
from harness.report_options import ReportOptions
from harness.scoring import (
    Counting,
    Inferred,
    Result,
    infer_batches,
    language_errors,
    manifest_errors,
    rates,
    score,
)
from harness.seen import seen
from manifest import Selection
from processes import RANK, cores, process_map
from text import read_rules


def _output_row(result: Result, with_nbest: bool) -> dict[str, Any]:
    """A row of --output."""
    fields = result.row.fields()
    fields.pop("nbest", None)  # an earlier search's, if the manifest is itself an --output
    fields |= {"pred_text": result.hypotheses[0].display_text, "errors": result.errors.word_errors}
    fields["loss"] = 1e9 if result.loss == math.inf else result.loss  # JSON has no infinity
    if with_nbest:
        fields["nbest"] = [each._asdict() for each in result.hypotheses]
    return fields


def main(argv: list[str]) -> None:
    args = decode_flags(argv)
    with ranks.connect():
        loaded = load_by_flags(args)
        if args.nbest and loaded.recogniser.mode == "published":  # which keeps only one text
            if args.mode:
                raise UserError("--nbest is for the CTC head. Leave it out, or --mode.")
            loaded = load_by_flags(Namespace(**vars(args) | {"mode": "ctc"}))
        recogniser = loaded.recogniser
        rules = read_rules(args.text_rules)
        counting = Counting(recogniser.tokenizer.normalize, loaded.language, rules)
        rows = manifest.everything(open_corpus(args.manifest, args.data_root, args.tier))
        if args.row and args.row > len(rows.ids):
            raise UserError(f"--row cannot be {args.row}: there are {len(rows.ids):,} utterances.")
        rows = Selection(rows.index, np.array([args.row - 1])) if args.row else rows
        inputs = [*args.manifest, args.run, args.lm, args.hotwords, args.against, args.text_rules]
        outputs.check([args.output, args.plot], args.overwrite, inputs + rows.index.sources)
        recogniser.tokenizer.warn_of_unknown(rows.index.characters, args.manifest[0])
        if recogniser.mode == "ctc" != recogniser.trained.head:
            say(f"decoding with CTC. This model also has --mode {recogniser.trained.head}.")
        elif recogniser.mode not in ("ctc", "published", args.mode):
            say(f"decoding with --mode {recogniser.mode}, which did better than ctc in validation.")
        more = None  # made before the search, so that a mistake in its flags costs no waiting
        if args.against or args.by or args.plot or args.lm or recogniser.mode != "ctc":
            more = ReportOptions(args, rows, recogniser, counting)

        # Beam search is plain Python, so it takes processes to use several cores.
        processes = cores() if recogniser.beam and recogniser.mode != "published" else 1
        with process_map(processes, "searching", "Try a narrower --beam.") as mapping:
            searching = beam_search if args.nbest else recogniser.searching  # which keeps them all
            recogniser = replace(recogniser, mapping=mapping, searching=searching)
            batches: Iterable[Inferred] = infer_batches(recogniser.trained, rows)
            if more and args.tune:
                recogniser, batches = more.tune(recogniser)
            results = score(batches, recogniser, args.nbest or 1, counting)
    if RANK != 0:
        return

    bad = [each.row for each in results if each.row.problem]
    if not any(each.seconds for each in results):
        raise UserError(manifest.too_many_bad([(row, row.problem) for row in bad], len(results)))
    for row in bad[:10]:
        warn(row.named(row.problem) + ".")
    if len(bad) > 10:
        warn(f"{len(bad) - 10:,} more utterances have problems. See: prepare.py check")
    if args.output:
        manifest.write(args.output, (_output_row(each, args.nbest) for each in results))
    tuned_on = "these" if args.tune else "validation" if loaded.is_tuned else None
    known = seen(results, loaded.history, more and more.lm, tuned_on)
    parts, languages = manifest_errors(results, rows), language_errors(results)
    for name, errors in (parts | languages).items():
        print(f"{errors if errors.words else 'no words'}  {escaped(name)}")
    figures = print_report(results, loaded, known)
    for key, some in ("by_manifest", parts), ("by_language", languages):
        if some:
            figures[key] = {name: rates(errors) for name, errors in some.items()}
    if more:
        figures |= more.report(results, recogniser, known)
    print(json.dumps(figures))
