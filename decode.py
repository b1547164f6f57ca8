"""From log-probabilities to text, by greedy or beam search, and from text to error rates.

Try: python decode.py runs/demo runs/demo/valid.jsonl --beam 16

Shapes: B rows, T frames, V vocabulary.
"""

import flags

if __name__ == "__main__":
    flags.answer_early("decode")

import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np
from torch import Tensor

import checkpoint
import data
import heads
import lm
import ranks
import report
import workers
from audio import SAMPLE_RATE
from checkpoint import Trained
from console import ProgressBar, UserError, command
from corpus import Selection
from index import Index
from lm import Fusion
from model import Heard, ctc_losses
from text import BLANK, is_unspaced

_LONGEST_SECONDS = 120  # for a loss, and so for rescoring: its table grows with the square of this
_TUNING_HOURS = 3  # whose output is kept in memory


def greedy(log_probs: Tensor, frame_lengths: Tensor) -> list[list[int]]:
    """Take the best token of each frame, merge repeats, then drop blanks."""
    best = log_probs.argmax(-1).cpu()  # (B, T); one copy, not one wait for the GPU per row
    # Merge before dropping: the blank in "l _ l" is what keeps both letters of "hello".
    merged = (best[row, :n].unique_consecutive() for row, n in enumerate(frame_lengths.tolist()))
    return [row[row != BLANK].tolist() for row in merged]


class Hypothesis(NamedTuple):
    text: str
    score: float = 0.0  # a natural log-probability, with what an LM adds


def _candidates(log_probs: np.ndarray, beam: int) -> Iterator[list[tuple[int, float, float]]]:
    """Each frame's likely tokens, best first, with their log-probabilities and probabilities.

    Both are relative to the frame's best. A run of frames with one and the same candidate, as a
    rule the blank, changes nothing after its first, so the rest are skipped.
    """
    relative = log_probs - log_probs.max(1, keepdims=True)
    likely = relative > -math.log(4 * beam)  # held-out speech gained nothing from less likely ones
    sure = np.where(likely.sum(1) == 1, relative.argmax(1), -1)
    likely[1:][(sure[1:] == sure[:-1]) & (sure[1:] >= 0)] = False
    frames, tokens = likely.nonzero()
    logs = relative[frames, tokens].astype(float)
    order = np.lexsort((-logs, frames))
    flat = list(zip(*(x[order].tolist() for x in (tokens, logs, np.exp(logs))), strict=True))
    ends = likely.sum(1).cumsum().tolist()
    return (flat[start:end] for start, end in zip([0, *ends], ends, strict=False) if start < end)


def beam_search(
    log_probs: np.ndarray, spellings: list[str], beam: int, fusion: Fusion | None = None
) -> list[Hypothesis]:
    """The likeliest texts for (T, V), each summed over its alignments (Hannun and others, 2014).

    A prefix is a text with its last token. It has two probabilities: of the paths that are now in
    a blank, and of those still in that token. Only after a blank is the same token a new one.
    """
    margin = 3 + math.log(beam)  # all pruning widens with the beam, so a wide one is exact
    # For each prefix: its two probabilities, the LM's score so far, and the LM's state.
    start: list[Any] = [1.0, 0.0, 0.0, fusion and fusion.start]
    kept = [(0.0, (" ", BLANK), start)]  # with their scores, best first
    scale = float(log_probs.max(1).sum())  # the log of what the probabilities were divided by
    for frame in _candidates(log_probs, beam):
        floor = max(kept[0][0] - margin, kept[-1][0] if len(kept) == beam else -math.inf) - 1
        grown = {prefix: [0.0, 0.0, *values[2:]] for _, prefix, values in kept}
        size = kept[0][2][0] + kept[0][2][1]  # dividing by it keeps long products from vanishing
        scale += math.log(size)
        for score, prefix, (in_blank, in_token, lm_score, state) in kept:
            (text, last), same = prefix, grown[prefix]
            in_blank, in_token = in_blank / size, in_token / size
            for token, log_p, p in frame:
                if token == BLANK:
                    same[0] += (in_blank + in_token) * p
                    continue
                reaching = (in_blank + in_token) * p
                if token == last:
                    same[1] += in_token * p
                    reaching = in_blank * p
                if score + log_p < floor or not reaching:
                    continue
                spelling = spellings[token].lstrip(" ") if text[-1] == " " else spellings[token]
                if longer := grown.get(key := (text + spelling, token)):
                    longer[1] += reaching  # another way to a prefix that is already there
                else:
                    after, change = fusion.after(state, spelling) if fusion else (None, 0.0)
                    grown[key] = [0.0, reaching, lm_score + change, after]
        kept = [(math.log(v[0] + v[1]) + v[2], key, v) for key, v in grown.items() if v[0] or v[1]]
        kept.sort(reverse=True)
        kept = [each for each in kept[:beam] if each[0] > kept[0][0] - margin]
    texts: dict[str, float] = {}
    for score, (text, _), values in kept:
        score += scale + (fusion.ending(values[3]) if fusion else 0.0)
        texts[text.strip()] = float(np.logaddexp(texts.get(text.strip(), -math.inf), score))
    return sorted(map(Hypothesis._make, texts.items()), key=lambda each: -each.score)


@dataclass(frozen=True)
class Search:
    """A model, and how its output becomes text. With no beam, the search is greedy."""

    trained: Trained
    mode: str = "ctc"
    beam: int = 0
    fusion: Fusion | None = None
    mapping: Callable[..., Iterator[Any]] = map  # or a pool's, which starts work at once

    def __call__(self, heard: Heard) -> Iterator[list[Hypothesis]]:
        """Each row's hypotheses, best first."""
        model, tokenizer = self.trained.model, self.trained.tokenizer
        if self.mode == "transducer":
            best = model.decoder.greedy(heard.encoded, heard.lengths)
        else:
            best = greedy(heard.log_probs, heard.lengths)
        if not self.beam:
            return ([Hypothesis(tokenizer.decode(tokens))] for tokens in best)
        rows = [x[:n] for x, n in zip(heard.log_probs.cpu().numpy(), heard.lengths, strict=True)]
        search = partial(
            beam_search, spellings=tokenizer.spellings, beam=self.beam, fusion=self.fusion
        )
        found = self.mapping(search, rows)
        if self.mode == "ctc":
            return found
        return map(partial(self._rescored, heard), range(len(rows)), found, best)

    def _rescored(
        self, heard: Heard, row: int, found: list[Hypothesis], best: list[int]
    ) -> list[Hypothesis]:
        """The other head only chooses among whole texts, so it cannot loop or stop early."""
        if not heard.lengths[row]:
            return found
        model, tokenizer = self.trained.model, self.trained.tokenizer
        texts = list(dict.fromkeys([*(each.text for each in found), tokenizer.decode(best)]))
        scores = heads.rescore(model.decoder, heard, row, list(map(tokenizer.encode, texts)))
        rescored = [
            Hypothesis(text, score + (self.fusion.score(text) if self.fusion else 0.0))
            for text, score in zip(texts, scores, strict=True)
            if score > -math.inf
        ]
        return sorted(rescored, key=lambda each: -each.score) or found


def searching(
    trained: Trained, mode: str, beam: int | None, arpa: str | Path | None,
    lm_weight: float | None, word_bonus: float | None,
) -> Search:  # fmt: skip
    """The search that these flags ask for."""
    if mode not in ("ctc", trained.head):
        raise UserError(f"this model has no {mode} head. Leave --mode out, or train --head {mode}.")
    if not arpa and (lm_weight, word_bonus) != (None, None):
        raise UserError("--lm-weight and --word-bonus need a language model. Give one with --lm.")
    weight = flags.USUAL_LM_WEIGHT if lm_weight is None else lm_weight
    bonus = flags.BONUS_PER_WEIGHT * weight if word_bonus is None else word_bonus
    cased = not trained.tokenizer.normalize.enabled
    fusion = Fusion(lm.load(arpa), weight, bonus, cased) if arpa else None
    usual = flags.USUAL_BEAM if fusion or mode == "attention" else 0
    return Search(trained, mode, beam or usual, fusion)


def count_errors(references: list[str], hypotheses: list[str]) -> Counter[str]:
    """Counts, which can be summed over batches and ranks, where rates could not."""
    words = jiwer.process_words(references, hypotheses)
    characters = jiwer.process_characters(references, hypotheses)
    return Counter(
        utterances=len(references),
        words=sum(len(reference.split()) for reference in references),
        substitutions=words.substitutions,
        deletions=words.deletions,
        insertions=words.insertions,
        characters=sum(map(len, references)),
        character_errors=characters.substitutions + characters.deletions + characters.insertions,
    )


@dataclass
class Scores:
    counts: Counter[str] = field(default_factory=Counter)
    hypotheses: dict[int, list[Hypothesis]] = field(default_factory=dict)  # by row of the index
    problems: dict[int, str] = field(default_factory=dict)
    loss_sum: float = 0.0
    loss_seconds: float = 0.0

    @property
    def wer(self) -> float:
        errors = sum(self.counts[kind] for kind in ("substitutions", "deletions", "insertions"))
        return errors / max(self.counts["words"], 1)

    @property
    def cer(self) -> float:
        return self.counts["character_errors"] / max(self.counts["characters"], 1)

    @property
    def loss(self) -> float:
        return self.loss_sum / max(self.loss_seconds, 1e-9)

    def add(self, other: "Scores") -> None:
        self.counts.update(other.counts)
        self.hypotheses |= other.hypotheses
        self.problems |= other.problems
        self.loss_sum += other.loss_sum
        self.loss_seconds += other.loss_seconds

    def rates(self, cer_first: bool) -> str:
        rates = [f"WER {self.wer:.2%}", f"CER {self.cer:.2%}"]
        return "  ".join(reversed(rates) if cer_first else rates)


class _Output(NamedTuple):
    """What the model made of one batch."""

    rows: list[int]
    heard: Heard
    scores: Scores  # its loss and its problems


def _listen(trained: Trained, index: Index, batches: list[Any], readers: int) -> Generator[_Output]:
    device = trained.device
    dataset = data.Scoring(index, trained.tokenizer)
    with (
        workers.loading(dataset, batches, readers, device.type == "cuda") as loaded,
        ProgressBar(len(batches), name="scoring", unit=" batches") as bar,
    ):
        for batch in loaded:
            heard = trained.model.hear(batch.waves, batch.sample_lengths)
            scores = Scores(problems=batch.problems)
            if batch.sample_lengths.max() <= _LONGEST_SECONDS * SAMPLE_RATE:
                losses = ctc_losses(*heard[:2], batch.tokens.to(device), batch.token_lengths).cpu()
                counted = batch.weights.bool() & ~losses.isinf()  # a text may not fit its frames
                scores.loss_sum = losses[counted].sum().item()
                scores.loss_seconds = batch.sample_lengths[counted].sum().item() / SAMPLE_RATE
            # An unreadable row says nothing, so its words count as deletions.
            heard = heard._replace(lengths=heard.lengths * batch.weights.long())
            yield _Output(batch.rows.tolist(), heard, scores)
            bar.update()


def _batches(trained: Trained, selection: Selection) -> list[Any]:
    """This rank's. They are cut with no regard to the ranks, so any number counts the same."""
    seconds = 240 if trained.device.type == "cuda" else 40
    batches = data.scoring_batches(selection.index, selection.rows, seconds)
    return list(batches)[ranks.RANK :: ranks.COUNT]


def _score(outputs: Iterable[_Output], index: Index, search: Search, nbest: int = 1) -> Scores:
    """Search and count on this rank, and give all the ranks the sum."""
    mine, total = Scores(), Scores()
    waiting: deque[tuple[_Output, Iterator[list[Hypothesis]]]] = deque()

    def count_oldest() -> None:
        (rows, _, scores), found = waiting.popleft()
        said = {row: hypotheses[:nbest] for row, hypotheses in zip(rows, found, strict=True)}
        references = [search.trained.tokenizer.normalize(index[row].text) for row in rows]
        counts = count_errors(references, [said[row][0].text for row in rows])
        mine.add(replace(scores, counts=counts, hypotheses=said))

    for output in outputs:
        waiting.append((output, search(output.heard)))
        if len(waiting) > (ranks.cores() if search.beam else 0):  # enough to keep a pool busy
            count_oldest()
    while waiting:
        count_oldest()
    for scores in ranks.gather(mine):
        total.add(scores)
    return total


def evaluate(
    trained: Trained, selection: Selection, readers: int = 0, interrupted: Callable[[], bool] = bool
) -> Scores:
    """Score each row once, by greedy search in float32, shared among the ranks."""
    index, batches = selection.index, _batches(trained, selection)
    with closing(_listen(trained, index, batches, readers)) as outputs:
        return _score(takewhile(lambda _: not interrupted(), outputs), index, Search(trained))


def _decode(rows: Selection, search: Search, tune: bool, nbest: int) -> tuple[Scores, Search]:
    """The scores, and the search that gave them, whose LM weights may have been tuned."""
    trained, index = search.trained, rows.index
    batches, readers = _batches(trained, rows), ranks.default_workers(trained.device)
    outputs: Iterable[_Output] = _listen(trained, index, batches, readers)
    if tune and search.fusion:
        every = math.ceil(rows.hours / _TUNING_HOURS / ranks.COUNT) or 1
        kept = list(_listen(trained, index, batches[::every], readers))
        fusing = partial(Fusion, search.fusion.lm, cased=search.fusion.cased)

        def error_rate(weight: float, bonus: float) -> float:
            scores = _score(kept, index, replace(search, fusion=fusing(weight, bonus)))
            return scores.cer if is_unspaced(index.characters) else scores.wer

        search = replace(search, fusion=fusing(*report.tune(error_rate)))
        outputs = kept if every == 1 else outputs
    return _score(outputs, index, search, nbest), search


def main(argv: list[str]) -> None:
    args = flags.decode(argv)
    with ranks.joined(args.device) as device:
        trained = checkpoint.trained(args.run, device)
        search = searching(trained, args.mode, args.beam, args.lm, args.lm_weight, args.word_bonus)
        rows = report.introduce(args, search, _LONGEST_SECONDS)
        # Beam search is plain Python, so it takes processes to use the cores.
        with workers.mapping(ranks.cores() if search.beam else 1) as mapping:
            search = replace(search, mapping=mapping)
            scores, search = _decode(rows, search, args.tune, args.nbest or 1)
    if ranks.RANK == 0:
        if args.plot:
            report.plot(args.plot, rows.index[rows.rows[0]], search, beam_search)
        report.conclude(args, rows.index, scores, search)


if __name__ == "__main__":
    command(main)
