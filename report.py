"""All that `decode.py` says: how sure a rate is, what gets confused, and the LM's best weights."""

import json
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np
import torch

import audio
import manifest
import plots
from console import UserError, printable, say, warn
from corpus import Selection, everything
from flags import BONUS_PER_WEIGHT, USUAL_BEAM
from index import Index, open_index
from manifest import Row
from text import Tokenizer, is_unspaced, split_words

_DRAWN_SECONDS = 10
_WEIGHTS = (0, 0.15, 0.3, 0.5, 0.75, 1, 1.5, 2)
_BONUSES = (-2, -1, 0, 1, 2, 3, 4.5, 6)
_RESAMPLINGS, _CONFUSIONS, _WORST, _COLUMNS = 1000, 8, 3, 94
_NOTHING = "*"


class Said(NamedTuple):
    row: Row
    reference: str
    hypothesis: str


def tune(error_rate: Callable[[float, float], float]) -> tuple[float, float]:
    """The weight and bonus with the least error, moving one at a time. Ties go to the smaller."""

    @cache
    def error(pair: tuple[float, float]) -> float:
        rate = error_rate(*pair)
        say(f"--lm-weight {pair[0]:<4g} --word-bonus {pair[1]:<4g} {rate:.2%}")
        return rate

    best = min(((weight, round(BONUS_PER_WEIGHT * weight, 2)) for weight in _WEIGHTS), key=error)
    best = min([best, *((best[0], bonus) for bonus in _BONUSES)], key=error)
    return min([best, *((weight, best[1]) for weight in _WEIGHTS)], key=error)


def interval(errors: list[int], sizes: list[int]) -> list[float]:
    """Where 95% of the rates lie when the utterances are drawn again (Bisani and Ney, 2004)."""
    kinds, counts = np.unique([errors, sizes], axis=1, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(errors), counts / len(errors), _RESAMPLINGS)
    return np.quantile(draws @ kinds[0] / (draws @ kinds[1]).clip(1), [0.025, 0.975]).tolist()


def _aligned(reference: list[str], hypothesis: list[str]) -> list[tuple[str, str]]:
    """Pairs of what was said and what was written. One of them may be empty."""
    pairs: list[tuple[str, str]] = []
    for chunk in jiwer.process_words(" ".join(reference), " ".join(hypothesis)).alignments[0]:
        said = reference[chunk.ref_start_idx : chunk.ref_end_idx]
        written = hypothesis[chunk.hyp_start_idx : chunk.hyp_end_idx]
        pairs += zip(said or [""] * len(written), written or [""] * len(said), strict=True)
    return pairs


def _side_by_side(pairs: list[tuple[str, str]]) -> list[str]:
    """Two lines, from a little before the first error, with a third that marks the errors."""
    first = next(place for place, (said, written) in enumerate(pairs) if said != written)
    cut = " ..." * (first > 3)
    lines = ["  ref:" + cut, "  hyp:" + cut, " " * (6 + len(cut))]
    for said, written in pairs[max(first - 3, 0) :]:
        width = max(len(said), len(written))
        if len(lines[0]) + width > _COLUMNS and len(lines[0]) > 6 + len(cut):
            return [line + " ..." for line in lines[:2]] + lines[2:]
        cells = said or _NOTHING, written or _NOTHING, "^" * width * (said != written)
        lines = [f"{line} {cell:{width}}" for line, cell in zip(lines, cells, strict=True)]
    return lines


def describe(utterances: list[Said], by_character: bool) -> list[float]:
    """Print the report, and return the interval of the rate that it counts."""
    split = split_words if by_character else str.split
    confusions: Counter[tuple[str, str]] = Counter()
    errors, sizes = [], []
    for _, reference, hypothesis in utterances:
        wrong = [(a, b) for a, b in _aligned(split(reference), split(hypothesis)) if a != b]
        confusions.update(wrong)
        errors.append(len(wrong))
        sizes.append(len(split(reference)))
    low, high = interval(errors, sizes)
    lines = [
        f"95% interval: {low:.2%} to {high:.2%} of the {'characters' * by_character or 'words'}"
    ]
    if confusions:
        common = confusions.most_common(_CONFUSIONS)
        listed = (f"{a or _NOTHING} > {b or _NOTHING} ({count})" for (a, b), count in common)
        lines.append(f"commonest errors: {', '.join(listed)}")
    for place in np.argsort(-np.array(errors), kind="stable")[:_WORST]:
        row, reference, hypothesis = utterances[place]
        if errors[place]:
            lines.append(row.named(f"has {errors[place]} of {sizes[place]} wrong"))
            lines += _side_by_side(_aligned(split(reference), split(hypothesis)))
    print("\n".join(printable(line.rstrip()) for line in lines))
    return [low, high]


def warn_of_unknown(tokenizer: Tokenizer, characters: dict[str, int]) -> None:
    if unknown := tokenizer.unknown(characters):
        warn(
            f"the model cannot write {' '.join(unknown[:60])}, which its first training text did "
            "not have. They stay in the references, as errors. To add them, train with --init."
        )


def introduce(args: Namespace, search: Any, longest_rescored: float) -> Selection:
    """The rows to score, after all that can be said or refused before the model runs."""
    index, tokenizer = open_index([args.manifest], args.data_root), search.trained.tokenizer
    for output in filter(None, [args.output, args.plot]):
        manifest.check_output(output, [args.manifest, args.run, args.lm or "", *index.sources])
    if (args.row or 0) > len(index):
        raise UserError(f"--row cannot be {args.row}: {args.manifest} has {len(index):,} rows.")
    rows = Selection(index, np.array([args.row - 1])) if args.row else everything(index)
    longest = index[rows.rows[index.records["duration"][rows.rows].argmax()]]
    if args.mode != "ctc" and search.beam and (longest.duration or 0) > longest_rescored:
        problem = f"is over the {longest_rescored} s that a second head can rescore"
        raise UserError(f"{longest.named(problem)}. Use --mode ctc, or transcribe.py.")
    if args.mode != search.trained.head:
        say(f"decoding with CTC. This model also has --mode {search.trained.head}.")
    warn_of_unknown(tokenizer, index.characters)
    if search.fusion:
        texts = (tokenizer.normalize(row.text) for row in rows.sample(10_000))
        search.fusion.lm.report_unknown(texts, args.manifest)
    return rows


def plot(path: Path, row: Row, search: Any, beam_search: Callable[..., list[Any]]) -> None:
    """The row's first seconds, with the beam as it stood at five moments."""
    trained, spellings = search.trained, search.trained.tokenizer.spellings
    try:
        wave = audio.convert(*audio.decode(row.clip, strict=False))
    except audio.BadAudio as error:
        return warn(f"{row.named(row.problem or str(error))}. Draw another with --row.")
    log_probs = trained.model.hear(wave[None], torch.tensor([len(wave)])).log_probs[0].cpu().numpy()
    log_probs = log_probs[: round(_DRAWN_SECONDS / trained.frame_seconds)]
    beams = {
        frames: beam_search(log_probs[:frames], spellings, search.beam or USUAL_BEAM, search.fusion)
        for frames in (math.ceil(len(log_probs) * fifths / 5) for fifths in range(1, 6))
    }
    reference = trained.tokenizer.normalize(row.text)
    plots.search(path, reference, log_probs, trained.frame_seconds, spellings, beams)


def conclude(args: Namespace, index: Index, scores: Any, search: Any) -> None:
    """Write --output, and print the report with its last line of JSON."""
    for row, problem in sorted(scores.problems.items()):
        warn(index[row].named(problem) + ".")
    normalize, counts = search.trained.tokenizer.normalize, scores.counts
    found = [(index[row], hypotheses) for row, hypotheses in sorted(scores.hypotheses.items())]
    said = [Said(row, normalize(row.text), best.text) for row, (best, *_) in found]
    if len(scores.problems) == len(said) and not any(each.hypothesis for each in said):
        raise UserError(f"no row of {args.manifest} could be read. Check it, and --data-root.")
    if args.output:
        rows = [each.row.fields() | {"pred_text": each.hypothesis} for each in said]
        for fields, (_, hypotheses) in zip(rows, found if args.nbest else [], strict=False):
            fields["nbest"] = [each._asdict() for each in hypotheses]
        manifest.write(args.output, rows)
    unspaced = is_unspaced(index.characters)
    print(
        f"{scores.rates(unspaced)}  ({counts['substitutions']} substitutions, "
        f"{counts['deletions']} deletions and {counts['insertions']} insertions in "
        f"{counts['words']} words)"
    )
    result: dict[str, Any] = {"wer": scores.wer, "cer": scores.cer, **counts}
    result |= {"bad_rows": len(scores.problems), "interval": describe(said, unspaced)}
    if fusion := search.fusion:
        result |= {"lm_weight": fusion.weight, "word_bonus": fusion.bonus}
        if args.tune:
            print(f"best here: --lm-weight {fusion.weight:g} --word-bonus {fusion.bonus:g}")
    print(json.dumps(result))
