"""Scoring a corpus: the model runs on each batch, and then its output is searched and counted."""

import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat, takewhile
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

import data
import manifest
import numerals
from console import ProgressBar
from data import Batch, Utterance
from decode import Errors, HeadScores, Hypothesis, Recogniser, Trained, count_errors
from harness import ranks, workers
from harness.corpus import by_manifest
from harness.fingerprints import no_fingerprints, read_leniently
from harness.memory import is_out_of_memory
from heads import better_head
from manifest import Index, Row, Selection
from model import FRAME_RATE, SAMPLE_RATE, Model, Output, ctc_losses
from processes import RANK, WORLD_SIZE, Halt, cores
from text import Normalizer, Tokenizer

LONGEST_SECONDS = 120  # of an utterance that gets a loss, whose table grows with the square of this


class Result(NamedTuple):
    """How the model did on one utterance."""

    row: Row  # with any problem that reading it has shown
    fingerprint: np.ndarray
    seconds: float  # 0 if it could not be read
    loss: float | None  # CTC's, per second of audio: infinite if the text cannot fit
    reference: str = ""  # normalised
    hypotheses: list[Hypothesis] = []
    errors: Errors = Errors()
    by_head: dict[str, Errors] = {}  # in a validation of two heads. The rest is of the better.
    language: str = ""  # if it is known
    compared: tuple[str, str] = ("", "")  # the reference and the hypothesis, as they were counted

    @property
    def hypothesis(self) -> str:
        return self.hypotheses[0].text


# For one batch: the model's output, and by id the results, which as yet lack a text.
Inferred = tuple[Output, dict[int, Result]]


@dataclass(frozen=True)
class Counting:
    """What is done to both normalised texts before their errors are counted."""

    normalize: Normalizer
    language: str = ""  # for a row that names none
    rules: tuple[tuple[str, str], ...] = ()  # of decode.py's --text-rules

    @cached_property
    def _with_rules(self) -> Normalizer:
        return replace(self.normalize, rules=self.rules)

    def scored(self, result: Result, hypothesis: Hypothesis) -> Result:
        """With this hypothesis's errors."""
        reference, text = result.reference, hypothesis.text
        if self.rules:  # which find their text as it is written
            reference = self._with_rules(self.normalize.ruled(result.row.text))
            text = self._with_rules(hypothesis.display_text)
        both = numerals.as_said(reference, text, result.language, replace(self.normalize, rules=()))
        return result._replace(errors=count_errors([both[0]], [both[1]]), compared=both)

    def language_of(self, row: Row, hypotheses: list[Hypothesis]) -> str:
        used = next(filter(None, (getattr(x, "language", "") for x in hypotheses)), "")
        return used or numerals.language_code(row.columns.get("language")) or self.language


def total(results: Iterable[Result]) -> Errors:
    return sum((each.errors for each in results), Errors())


def rates(errors: Errors) -> dict[str, Any]:
    """There are none for no words."""
    return {"wer": errors.wer, "cer": errors.cer} if errors.words else {"wer": None, "cer": None}


def head_scores(results: list[Result]) -> HeadScores:
    names = results[0].by_head if results else ()
    totals = {name: sum((each.by_head[name] for each in results), Errors()) for name in names}
    return {name: {"wer": errors.wer, "cer": errors.cer} for name, errors in totals.items()}


def manifest_errors(results: list[Result], rows: Selection) -> dict[str, Errors]:
    """Where `rows`, whose results these are, come from several."""
    return {name: total(results[x] for x in places) for name, places in by_manifest(rows).items()}


def language_errors(results: list[Result]) -> dict[str, Errors]:
    """Where there are several. A few short utterances always seem to be in another."""
    counts = Counter(each.language for each in results if each.language).most_common()
    if len(counts) < 2 or 20 * counts[1][1] < len(results):
        return {}
    return {name: total(x for x in results if x.language == name) for name, _ in counts}


def mean_loss(results: Iterable[Result]) -> float:
    known = [(x.loss, x.seconds) for x in results if x.loss is not None and x.loss != math.inf]
    return sum(loss * seconds for loss, seconds in known) / max(sum(s for _, s in known), 1e-9)


def evaluate(
    trained: Trained, rows: Selection, interrupted: Callable[[], bool] = lambda: False,
    worker_count: int | None = None,
) -> list[Result]:  # fmt: skip
    """Training's validation: every utterance by greedy search, or none if it is `interrupted`."""
    with closing(infer_batches(trained, rows, worker_count)) as batches:
        wanted = takewhile(lambda _: not interrupted(), batches)
        language = getattr(trained.model.decoder, "language", None) or ""
        counting = Counting(trained.tokenizer.normalize, language)
        if trained.head == "ctc":
            results = score(wanted, Recogniser(trained))
        else:
            from extras.heads.both import BothHeads

            results = _of_better_head(
                score(wanted, BothHeads(trained), 2, counting), trained.head, counting
            )
    return results if len(results) == len(rows.ids) else []


def _of_better_head(results: list[Result], head: str, counting: Counting) -> list[Result]:
    seconds = [counting.scored(each, each.hypotheses[1]) for each in results]
    by_head = [{"ctc": a.errors, head: b.errors} for a, b in zip(results, seconds, strict=True)]
    results = [each._replace(by_head=both) for each, both in zip(results, by_head, strict=True)]
    is_second = better_head(head, head_scores(results)) != "ctc"
    return [
        each._replace(hypotheses=[each.hypotheses[is_second]], by_head=both)
        for each, both in zip(seconds if is_second else results, by_head, strict=True)
    ]


def _load_leniently(row: Row, tokenizer: Tokenizer) -> Utterance:
    """An utterance whose only fault is a wrong duration is still scored."""
    row = manifest.check_words(row, tokenizer.normalize)
    wave, found, problem = read_leniently(row)
    if wave is None:
        return data.padding_utterance(problem)
    metadata = row.fields() | {"fingerprint": found}
    return Utterance(wave, tokenizer.encode(row.text), metadata, problem=problem)


@dataclass
class ScoringSet(Dataset):
    """`dataset[ids]` reads one of the `scoring_batches`, with no augmentation."""

    index: Index
    tokenizer: Tokenizer

    def __getitem__(self, ids: np.ndarray) -> list[Batch]:
        rows = [self.index[each] for each in ids]
        with ThreadPoolExecutor(data.READS_IN_FLIGHT) as pool:
            utterances = list(pool.map(_load_leniently, rows, repeat(self.tokenizer)))
        # A bad utterance may be far longer than its row says, so it goes alone and pads no other.
        good = [place for place, each in enumerate(utterances) if not each.problem]
        groups = [good, *([place] for place, each in enumerate(utterances) if each.problem)]
        return [
            replace(data.collate([utterances[place] for place in group]), ids=ids[group].tolist())
            for group in groups
            if group
        ]


def scoring_batches(
    index: Index, ids: np.ndarray, seconds: float, least_seconds: float = 0.5
) -> Iterator[np.ndarray]:
    """Every utterance once, longest first, in batches of at most `seconds` with their padding."""
    durations = index.records["duration"]
    ids = ids[np.argsort(-durations[ids], kind="stable")]
    while len(ids):
        count = max(1, int(seconds / max(durations[ids[0]], least_seconds)))
        yield ids[:count]
        ids = ids[count:]


def infer_batches(
    trained: Trained, rows: Selection, worker_count: int | None = None
) -> Generator[Inferred]:
    """Run the model on this rank's share of the batches."""
    seconds = 240 if trained.device.type == "cuda" else 40
    # The batches are cut with no regard to the ranks, so that any number of them scores the same.
    least = max(trained.model.encoder.least_frames / FRAME_RATE / 4, 0.5)  # Whisper pads
    jobs = list(scoring_batches(rows.index, rows.ids, seconds, least))
    jobs = jobs[RANK::WORLD_SIZE]
    # Another process reads, so that a file which crashes its decoder cannot end a run unsaved.
    worker_count = 0 if worker_count == 0 else max(workers.default_count(trained.device) // 2, 1)
    dataset = ScoringSet(rows.index, trained.tokenizer)
    with (
        workers.load(dataset, jobs, worker_count, trained.device) as loaded,
        ProgressBar(len(jobs), name="scoring", unit=" batches") as bar,
    ):
        for batches in loaded:
            while batches:
                batch = batches.pop()
                try:
                    yield _infer_batch(trained.model, batch, rows.index)
                except RuntimeError as error:  # padding changes no result, so halves will do
                    if not is_out_of_memory(error):
                        raise
                    if len(batch.ids) == 1:
                        problem = rows.index[batch.ids[0]].named("does not fit in memory")
                        raise Halt(f"{problem}. Cut it into shorter utterances.") from None
                    batches += batch.split(math.ceil(len(batch.ids) / 2))
            bar.update()


def _infer_batch(model: Model, batch: data.Batch, index: Index) -> Inferred:
    output = model.infer(batch.waves, batch.sample_lengths, batch.metadata)
    seconds = (batch.sample_lengths * batch.weights / SAMPLE_RATE).tolist()
    losses = None
    if max(seconds) <= LONGEST_SECONDS and output.log_probs.numel():  # there may be no CTC head
        tokens = batch.tokens.to(output.log_probs.device)
        losses = ctc_losses(output.log_probs, output.lengths, tokens, batch.token_lengths).tolist()
    results = {}
    for place, number in enumerate(batch.ids):
        if not (row := index[number]).problem:
            row = row._replace(problem=batch.problems[place], was_opened=True)
        loss = losses[place] / seconds[place] if losses and seconds[place] else None
        found = batch.metadata[place].get("fingerprint", no_fingerprints(1)[0])
        results[number] = Result(row, found, seconds[place], loss)
    # An utterance that could not be read has no frames, so its words count as deletions.
    return output._replace(lengths=output.lengths * batch.weights.long()), results


def score(
    batches: Iterable[Inferred], recogniser: Recogniser, nbest: int = 1,
    counting: Counting | None = None,
) -> list[Result]:  # fmt: skip
    """Every rank scores its share, and gets the results of all, in the manifest's order."""
    count = counting or Counting(recogniser.tokenizer.normalize)

    def share() -> dict[int, Result]:
        mine = {}
        for results, found in _search_ahead(batches, recogniser):
            for (number, result), hypotheses in zip(results.items(), found, strict=True):
                result = result._replace(
                    reference=count.normalize(result.row.text), hypotheses=hypotheses[:nbest],
                    language=count.language_of(result.row, hypotheses),
                )  # fmt: skip
                mine[number] = count.scored(result, hypotheses[0])
        return mine

    merged = {
        number: x for each in ranks.gather(ranks.on_every_rank(share)) for number, x in each.items()
    }
    return [merged[number] for number in sorted(merged)]


def _search_ahead(
    batches: Iterable[Inferred], recogniser: Recogniser
) -> Iterator[tuple[dict, Iterator]]:
    """Each batch with its search, begun a few batches ahead so that a pool always has work."""
    begun: deque[tuple[dict, Iterator]] = deque()
    for output, results in batches:
        begun.append((results, recogniser.search(output)))
        if len(begun) > (cores() if recogniser.beam else 0):
            yield begun.popleft()
    yield from begun
