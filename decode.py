"""From log-probabilities to text, by greedy or beam search, and from text to error rates.

Greedy search takes the best path. Many paths spell one text, though, so that may not be the best
text. Beam search keeps the best few texts so far, each with the sum over its paths, and can add the
opinion of a language model (LM).

The word error rate (WER) is the fewest words to substitute, delete and insert to turn the reference
into what the model wrote, divided by the words of the reference. The character error rate (CER) is
the same for characters.

Try: python decode.py runs/demo runs/demo/valid.jsonl --beam 16

Shapes: B rows, T frames, V vocabulary.
"""

from config import decode_flags
from console import ProgressBar, UserError, check_outputs, command, printable, say, warn

if __name__ == "__main__":
    command(decode_flags)  # --help and mistakes end here, before torch takes seconds to load

import json
import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from itertools import islice, takewhile, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jiwer
import numpy as np
from torch import Tensor

import checkpoint
import data
import manifest
import ranks
from checkpoint import Trained
from manifest import Index, Row, Selection
from model import BLANK, FRAME_RATE, SAMPLE_RATE, Heard, Model, ctc_losses
from text import Tokenizer, is_unspaced, scored_characters

LONGEST_SECONDS = 120  # of a row that gets a loss, whose table grows with the square of this


# Searching.


def greedy(log_probs: Tensor, frame_lengths: Tensor) -> list[list[int]]:
    """Take the best token of each frame, merge repeats, then drop blanks."""
    best = log_probs.argmax(-1).cpu()  # (B, T); one copy, not one wait for the GPU per row
    # Merge before dropping: the blank in "l _ l" is what keeps both letters of "hello".
    merged = (best[row, :n].unique_consecutive() for row, n in enumerate(frame_lengths.tolist()))
    return [row[row != BLANK].tolist() for row in merged]


class Hypothesis(NamedTuple):
    text: str
    score: float = 0.0  # a natural log-probability, with what an LM adds

    @property
    def written(self) -> str:
        """What is shown. A published decoder's has capitals and punctuation, unlike `text`."""
        return self.text


class Scorer(Protocol):
    """What adds to a text's score as it is spelt: an LM, or a list of hotwords."""

    start: Any  # a state, which is all that it has to remember of the text so far
    reach: float  # for its sake, the search tries tokens whose log-probability is this much lower

    def adjusted(self, log_probs: np.ndarray) -> np.ndarray:
        """The model's output (T, V), as the search is to see it."""

    def after(self, state: Any, spelling: str) -> tuple[Any, float]:
        """The state once these letters are added, and the change in the score."""

    def ending(self, state: Any) -> float:
        """The change if the text ends here."""


@dataclass(slots=True)
class _Prefix:
    """The beginning of a text, with the probability of all the paths so far that spell it.

    That is kept as two sums, since the last token, heard again, means two things. After a blank it
    is a new letter, as in "l _ l". Straight after itself it is the same one still, as in "l l".
    """

    text: str
    last_token: int
    lm_score: float  # what the LM has added for this text
    lm_state: Any
    ending_in_blank: float = 0.0
    ending_in_token: float = 0.0
    score: float = 0.0  # the log of both sums together, plus `lm_score`


Frame = dict[int, float]  # the probabilities of its likely tokens, best first


def beam_search(
    log_probs: Tensor | np.ndarray, spellings: list[str], beam: int, fusion: Scorer | None = None
) -> list[Hypothesis]:
    """The likeliest texts for (T, V), best first, by prefix beam search (Hannun et al., 2014).

    In each frame, `_grown` extends every prefix by the likely tokens, and `_best` keeps `beam` of
    the results. That is the whole search: the other lines only rescale, and skip hopeless work.

    `spellings` has what each token adds to a text, and `fusion` is an LM with its weights.
    """
    if isinstance(log_probs, Tensor):
        log_probs = log_probs.detach().float().cpu().numpy()
    if fusion:
        log_probs = fusion.adjusted(log_probs)
    # Every text begins after a space, as a word does.
    prefixes = [_Prefix(" ", BLANK, 0.0, fusion.start if fusion else None, ending_in_blank=1.0)]
    # A product of many probabilities would round to 0. So they are kept relative to the best, both
    # the tokens' and the prefixes', and this is the log of all that they have been divided by.
    log_divisor = float(np.nansum(log_probs.max(1)))
    margin = 3 + math.log(beam)  # drop what is this far behind: less, the wider the beam
    reach = fusion.reach if fusion else 0.0

    for frame in likely_tokens(log_probs, beam, reach):
        score_to_beat = prefixes[-1].score if len(prefixes) == beam else prefixes[0].score - margin
        divisor = prefixes[0].ending_in_blank + prefixes[0].ending_in_token
        log_divisor += math.log(divisor)
        # Allow 1 more, as several paths may add up to one prefix, and an LM may give a bonus.
        least_score = score_to_beat - 1 - reach
        grown = _grown(prefixes, frame, divisor, least_score, beam, spellings, fusion)
        prefixes = _best(grown, beam, margin)

    return ranked(
        (each.text, log_divisor + each.score + (fusion.ending(each.lm_state) if fusion else 0))
        for each in prefixes
    )


def ranked(scored_texts: Iterable[tuple[str, float]]) -> list[Hypothesis]:
    """Each text once, best first. Several prefixes may spell one, with different last tokens."""
    scores: dict[str, float] = {}
    for text, score in scored_texts:
        text = text.strip()
        scores[text] = float(np.logaddexp(scores.get(text, -math.inf), score))
    hypotheses = [Hypothesis(text, score) for text, score in scores.items()]
    return sorted(hypotheses, key=attrgetter("score"), reverse=True)


def _grown(
    prefixes: list[_Prefix], frame: Frame, divisor: float, least_score: float, beam: int,
    spellings: list[str], fusion: Scorer | None,
) -> Iterable[_Prefix]:  # fmt: skip
    """Take every path one frame further. Each token leaves its prefix as it is, or lengthens it.

    With p the token's probability, and `blank` and `token` the prefix's two sums:

        the blank:       same.blank += (blank + token) * p
        the last token:  same.token += token * p, and longer.token += blank * p
        any other:       longer.token += (blank + token) * p
    """
    grown = {
        (each.text, each.last_token): _Prefix(
            each.text, each.last_token, each.lm_score, each.lm_state
        )
        for each in prefixes
    }
    for place, prefix in enumerate(prefixes, 1):
        text, last_token = prefix.text, prefix.last_token
        after_blank = prefix.ending_in_blank / divisor
        after_token = prefix.ending_in_token / divisor
        same = grown[text, last_token]
        same.ending_in_blank += (after_blank + after_token) * frame.get(BLANK, 0.0)
        same.ending_in_token += after_token * frame.get(last_token, 0.0)

        # The 10th prefix with its 10th token has about 100 better pairs ahead of it. So a later
        # prefix tries fewer tokens, and a frame's work does not grow with the vocabulary.
        most_tokens = min(max(8, 4 * beam // place), len(frame))
        least_probability = math.exp(least_score - prefix.score)
        for token, probability in islice(frame.items(), most_tokens):
            if probability < least_probability:
                break
            before = after_blank if token == last_token else after_blank + after_token
            if token == BLANK or before == 0:
                continue

            spelling = spellings[token]
            if text[-1] == " ":
                spelling = spelling.lstrip(" ")  # two spaces are one
            key = text + spelling, token
            if key not in grown:  # else this is another way to a prefix that is there already
                lm_state, lm_change = None, 0.0
                if fusion:
                    lm_state, lm_change = fusion.after(prefix.lm_state, spelling)
                grown[key] = _Prefix(text + spelling, token, prefix.lm_score + lm_change, lm_state)
            grown[key].ending_in_token += before * probability
    return grown.values()


def _best(prefixes: Iterable[_Prefix], beam: int, margin: float) -> list[_Prefix]:
    """At most `beam` of them, best first, and none that is over `margin` behind the best."""
    possible = []
    for prefix in prefixes:
        probability = prefix.ending_in_blank + prefix.ending_in_token
        if probability > 0:
            prefix.score = math.log(probability) + prefix.lm_score
            possible.append(prefix)
    possible.sort(key=attrgetter("score"), reverse=True)
    least_score = possible[0].score - margin
    return [prefix for prefix in possible[:beam] if prefix.score > least_score]


def likely_tokens(log_probs: np.ndarray, beam: int, reach: float) -> Iterator[Frame]:
    """For each frame, the few tokens that are worth trying, relative to the frame's best."""
    best = log_probs.max(1)
    least = best - math.log(4 * beam) - reach  # held-out speech gained nothing from the rest
    frames, tokens = np.divmod(np.flatnonzero(log_probs > least[:, None]), log_probs.shape[1])
    probabilities = np.exp((log_probs[frames, tokens] - best[frames]).astype(float))
    order = np.lexsort((-probabilities, frames))  # by frame, and best first within each
    candidates = list(zip(tokens[order].tolist(), probabilities[order].tolist(), strict=True))
    start = 0
    previous: Frame = {}
    for count in np.bincount(frames).tolist():
        frame = dict(candidates[start : start + count])
        # Most frames have only one token, as a rule the blank. Heard again, it changes nothing.
        # A frame that is not a number has none.
        if count > 1 or (count and frame != previous):
            yield frame
        start, previous = start + count, frame


@dataclass(frozen=True)
class Recogniser:
    """A model, and how its output becomes text. With no beam, the search is greedy."""

    trained: Trained
    beam: int = 0
    scorer: Scorer | None = None
    searching: Callable[..., list[Hypothesis]] = beam_search  # or, with an LM, a faster one
    mapping: Callable[..., Iterator[list[Hypothesis]]] = map  # or a pool's, to use more cores
    mode: str = "ctc"  # the head. The others' searches are in `extras/`.

    @property
    def model(self) -> Model:
        return self.trained.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.trained.tokenizer

    def search(self, heard: Heard) -> Iterator[list[Hypothesis]]:
        """Each row's hypotheses, best first."""
        if not self.beam:
            best = greedy(heard.log_probs, heard.lengths)
            return ([Hypothesis(self.tokenizer.decode(tokens))] for tokens in best)
        log_probs = heard.log_probs.cpu().numpy()
        rows = [log_probs[row, :length] for row, length in enumerate(heard.lengths.tolist())]
        spellings = self.tokenizer.spellings
        search = partial(self.searching, spellings=spellings, beam=self.beam, fusion=self.scorer)
        return self.mapping(search, rows)

    def __call__(
        self, sound: Any, rate: int | None = None, *, text: str | None = None,
        channel: int | None = None,
    ) -> Any:  # fmt: skip
        """The `text`, `words` and `duration` of a recording of any length: see docs/decoding.md."""
        from extras.recordings import transcripts

        return transcripts.transcribed(self, sound, rate, text, channel)


def load(
    run: str | Path, *, mode: str | None = None, beam: int | None = None,
    lm: str | Path | None = None, lm_weight: float | None = None, word_bonus: float | None = None,
    device: str | None = None, chunk_ms: int | None = None, hotwords: str | Path | None = None,
    language: str | None = None, lexicon: str | None = None, blank_penalty: float | None = None,
) -> Recogniser:  # fmt: skip
    """From a run folder, a checkpoint or a published model. The options are the flags'."""
    recogniser = Recogniser(checkpoint.trained(run, ranks.device_named(device)), beam or 0)
    more = lm, lm_weight, word_bonus, blank_penalty, lexicon, hotwords, chunk_ms, language
    is_plain = mode in (None, "ctc") and all(each is None for each in more)
    if not is_plain or recogniser.trained.head == "published":
        from extras.search import options

        return options.applied(recogniser, run, mode, *more)
    return recogniser


# Counting errors.


@dataclass(frozen=True)
class Errors:
    """Counts, which can be summed over rows and ranks. A mean of rates would be wrong."""

    utterances: int = 0
    words: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    characters: int = 0
    character_errors: int = 0

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def tally(self, by_character: bool) -> tuple[int, int]:
        """The errors, and the size of the reference."""
        if by_character:
            return self.character_errors, self.characters
        return self.substitutions + self.deletions + self.insertions, self.words

    def rate(self, by_character: bool) -> float:
        errors, size = self.tally(by_character)
        return errors / max(size, 1)

    @property
    def wer(self) -> float:
        return self.rate(by_character=False)

    @property
    def cer(self) -> float:
        return self.rate(by_character=True)

    def shown(self, cer_first: bool = False) -> str:
        wer, cer = f"WER {self.wer:.2%}", f"CER {self.cer:.2%}"
        return f"{cer}  {wer}" if cer_first else f"{wer}  {cer}"


def count_errors(references: list[str], hypotheses: list[str]) -> Errors:
    words = jiwer.process_words(references, hypotheses)
    spelt = [scored_characters(reference) for reference in references]
    characters = jiwer.process_characters(spelt, [scored_characters(each) for each in hypotheses])
    return Errors(
        utterances=len(references),
        words=sum(len(reference.split()) for reference in references),
        substitutions=words.substitutions,
        deletions=words.deletions,
        insertions=words.insertions,
        characters=sum(map(len, spelt)),
        character_errors=characters.substitutions + characters.deletions + characters.insertions,
    )


def interval(
    errors: np.ndarray, sizes: np.ndarray, speakers: list[str], tail: float = 0.025
) -> list[float]:
    """Where 95% of the rates lie when the test set is drawn again at random: the bootstrap.

    One speaker's errors go together, so it is drawn by speakers too, and the wider bounds hold.
    """
    _, owners = np.unique(
        [name or f"\n{n}" for n, name in enumerate(speakers)], return_inverse=True
    )
    bounds = []
    for units in [errors, sizes], [np.bincount(owners, errors), np.bincount(owners, sizes)]:
        # Equal pairs of errors and size are drawn together, which is faster.
        kinds, counts = np.unique(units, axis=1, return_counts=True)
        draws = np.random.default_rng(0).multinomial(counts.sum(), counts / counts.sum(), 1000)
        bounds += np.quantile(
            draws @ kinds[0] / (draws @ kinds[1]).clip(1), [tail, 1 - tail]
        ).tolist()
    return [min(bounds), max(bounds)]


# Scoring a corpus: the model listens to each batch, and then its output is searched and counted.


class Result(NamedTuple):
    """How the model did on one row."""

    row: Row  # with any problem that reading it has shown
    mark: np.ndarray
    seconds: float  # 0 if it could not be read
    loss: float | None  # CTC's, per second of audio: infinite if the text cannot fit
    reference: str = ""  # normalised
    hypotheses: list[Hypothesis] = []
    errors: Errors = Errors()

    @property
    def hypothesis(self) -> str:
        return self.hypotheses[0].text


Listened = tuple[Heard, dict[int, Result]]  # for one batch, with results by row that lack a text


def total(results: Iterable[Result]) -> Errors:
    return sum((each.errors for each in results), Errors())


def mean_loss(results: Iterable[Result]) -> float:
    known = [(x.loss, x.seconds) for x in results if x.loss is not None and x.loss != math.inf]
    return sum(loss * seconds for loss, seconds in known) / max(sum(s for _, s in known), 1e-9)


def evaluate(
    trained: Trained,
    rows: Selection,
    interrupted: Callable[[], bool] = lambda: False,
    workers: int | None = None,
) -> list[Result]:
    """Training's validation: every row by greedy search."""
    with closing(listen(trained, rows, workers)) as batches:
        wanted = takewhile(lambda _: not interrupted(), batches)
        if trained.head == "published":
            from extras.decoders import search

            return search.validated(wanted, trained)
        return score(wanted, Recogniser(trained))


def listen(trained: Trained, rows: Selection, workers: int | None = None) -> Generator[Listened]:
    """Run the model on this rank's share of the batches."""
    seconds = 240 if trained.device.type == "cuda" else 40
    # The batches are cut with no regard to the ranks, so that any number of them scores the same.
    least = max(trained.model.encoder.least_frames / FRAME_RATE / 4, 0.5)  # Whisper pads its rows
    jobs = list(data.scoring_batches(rows.index, rows.rows, seconds, least))
    jobs = jobs[ranks.RANK :: ranks.COUNT]
    # Another process reads, so that a file which crashes its decoder cannot end a run unsaved.
    workers = 0 if workers == 0 else max(ranks.default_workers(trained.device) // 2, 1)
    dataset = data.Scoring(rows.index, trained.tokenizer)
    with (
        data.loading(dataset, jobs, workers, trained.device) as loaded,
        ProgressBar(len(jobs), name="scoring", unit=" batches") as bar,
    ):
        for batches in loaded:
            while batches:
                batch = batches.pop()
                try:
                    yield _listened(trained.model, batch, rows.index)
                except RuntimeError as error:  # padding changes no result, so halves will do
                    if not ranks.is_out_of_memory(error):
                        raise
                    if len(batch.rows) == 1:
                        problem = rows.index[batch.rows[0]].named("does not fit in memory")
                        raise ranks.Halt(f"{problem}. Cut it into shorter rows.") from None
                    batches += batch.parts(math.ceil(len(batch.rows) / 2))
            bar.update()


def _listened(model: Model, batch: data.Batch, index: Index) -> Listened:
    heard = model.hear(batch.waves, batch.sample_lengths)
    seconds = (batch.sample_lengths * batch.weights / SAMPLE_RATE).tolist()
    losses = None
    if max(seconds) <= LONGEST_SECONDS and heard.log_probs.numel():  # there may be no CTC head
        tokens = batch.tokens.to(heard.log_probs.device)
        losses = ctc_losses(heard.log_probs, heard.lengths, tokens, batch.token_lengths).tolist()
    results = {}
    for place, number in enumerate(batch.rows.tolist()):
        row = index[number]._replace(problem=batch.problems.get(number, ""))
        loss = losses[place] / seconds[place] if losses and seconds[place] else None
        results[number] = Result(row, batch.marks[place], seconds[place], loss)
    # A row that could not be read has no frames, so its words count as deletions.
    return heard._replace(lengths=heard.lengths * batch.weights.long()), results


def score(batches: Iterable[Listened], recogniser: Recogniser, nbest: int = 1) -> list[Result]:
    """Every rank scores its share, and gets the results of all, in the manifest's order."""

    def share() -> dict[int, Result]:
        mine = {}
        for results, found in _searched(batches, recogniser):
            for (number, result), hypotheses in zip(results.items(), found, strict=True):
                reference = recogniser.tokenizer.normalize(result.row.text)
                errors = count_errors([reference], [hypotheses[0].text])
                mine[number] = result._replace(
                    reference=reference, hypotheses=hypotheses[:nbest], errors=errors
                )
        return mine

    merged = {number: x for each in ranks.gather(ranks.each(share)) for number, x in each.items()}
    return [merged[number] for number in sorted(merged)]


def _searched(
    batches: Iterable[Listened], recogniser: Recogniser
) -> Iterator[tuple[dict, Iterator]]:
    """Each batch with its search, begun a few batches ahead so that a pool always has work."""
    begun: deque[tuple[dict, Iterator]] = deque()
    for heard, results in batches:
        begun.append((results, recogniser.search(heard)))
        if len(begun) > (ranks.cores() if recogniser.beam else 0):
            yield begun.popleft()
    yield from begun


# The command, and its report.


def _error_lines(results: list[Result], by_character: bool) -> Iterator[str]:
    """The commonest errors, and the three worst rows with an S, D or I under each error."""
    wrong = [each for each in results if each.errors.tally(by_character)[0]]
    wrong.sort(key=lambda each: each.errors.tally(by_character)[0], reverse=True)
    confusions: Counter[str] = Counter()
    worst = []
    for place, each in enumerate(wrong):
        texts = [each.reference, each.hypothesis]
        if by_character:
            texts = [" ".join(scored_characters(text).replace(" ", "␣")) for text in texts]
        aligned = jiwer.process_words(texts[0], texts[1])
        for chunk in aligned.alignments[0]:
            said = aligned.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
            written = aligned.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
            pairs = zip_longest(said, written, fillvalue="*")
            confusions.update(f"{old} > {new}" for old, new in pairs if old != new)
        if place < 3:
            worst.append(
                each.row.named("has {} of {} wrong".format(*each.errors.tally(by_character)))
            )
            picture = jiwer.visualize_alignment(aligned, show_measures=False, line_width=94)
            stretches = [stretch.splitlines() for stretch in picture.split("\n\n")[1:]]
            with_errors = [lines for lines in stretches if lines and lines[-1].strip()]
            worst += (f"  {line}" for lines in with_errors[:2] for line in lines)
    if confusions:
        yield "commonest errors: " + ", ".join(f"{x} ({n})" for x, n in confusions.most_common(8))
    yield from worst


def report(results: list[Result], trained: Trained, by_character: bool) -> dict[str, Any]:
    """Print the rates, how sure they are, and the worst rows. Return the figures."""
    errors = total(results)
    counts, sizes = np.array([each.errors.tally(by_character) for each in results]).T
    low, high = interval(counts, sizes, speakers=[each.row.speaker for each in results])
    lines = [
        f"{errors.shown(by_character)}  ({errors.substitutions} substitutions, {errors.deletions} "
        f"deletions and {errors.insertions} insertions in {errors.words} words)",
        f"95% interval: {low:.2%} to {high:.2%} of the {'characters' if by_character else 'words'}",
        *_error_lines(results, by_character),
    ]
    missed = (Counter(x.reference.split()) - Counter(x.hypothesis.split()) for x in results)
    if numbers := sum(any(map(str.isdecimal, word)) for each in missed for word in each.elements()):
        lines.append(
            f"{numbers:,} of the missed words have digits. Write numbers as they are said."
        )
    heard = data.Marks(trained.history.heard)
    if trained_on := sum(each.mark in heard for each in results):
        count = f"{trained_on:,} of these {len(results):,} rows"
        lines.append(f"the model trained on {count}. Their rates say nothing of new speech.")

    # A wrong transcript is unlikely even to a model that has trained on it.
    known = sorted((x for x in results if x.loss is not None), key=attrgetter("loss"), reverse=True)
    if unlikely := known[: min(len(known) // 10, 200 if 2 * trained_on > len(results) else 10)]:
        lines.append("least likely transcripts, by their loss for a second (--output has all):")
    for each in unlikely:
        texts = f"{each.reference[:50]!r}, heard as {each.hypothesis[:50]!r}"
        lines.append(f"  {each.loss:6.2f}  {each.row.named(texts)}")
    print("\n".join(printable(line.rstrip()) for line in lines))
    figures = {"wer": errors.wer, "cer": errors.cer, **asdict(errors), "interval": [low, high]}
    bad_rows = sum(bool(each.row.problem) for each in results)
    is_known = trained_on or trained.history.is_whole
    return figures | {"trained_on": trained_on if is_known else None, "bad_rows": bad_rows}


def _written(result: Result, by_character: bool, with_nbest: bool) -> dict[str, Any]:
    """A row of --output."""
    fields = result.row.fields()
    fields.pop("nbest", None)  # an earlier search's, if the manifest is itself an --output
    fields |= {
        "pred_text": result.hypotheses[0].written,
        "errors": result.errors.tally(by_character)[0],
    }
    fields["loss"] = 1e9 if result.loss == math.inf else result.loss  # JSON has no infinity
    if with_nbest:
        fields["nbest"] = [each._asdict() for each in result.hypotheses]
    return fields


def main(argv: list[str]) -> None:
    args = decode_flags(argv)
    with ranks.connected():
        options = {name: getattr(args, name) for name in load.__kwdefaults__ or ()}
        recogniser = load(args.run, **options)
        rows = manifest.everything(manifest.open_index(args.manifest, args.data_root, args.tier))
        if args.row and args.row > len(rows.rows):
            raise UserError(f"--row cannot be {args.row}: there are {len(rows.rows):,} rows.")
        rows = Selection(rows.index, np.array([args.row - 1])) if args.row else rows
        inputs = [*args.manifest, args.run, args.lm, args.hotwords, args.against]
        check_outputs([args.output, args.plot], args.overwrite, inputs + rows.index.sources)
        recogniser.tokenizer.warn_of_unknown(rows.index.characters, args.manifest[0])
        if recogniser.mode == "ctc" != recogniser.trained.head:
            say(f"decoding with CTC. This model also has --mode {recogniser.trained.head}.")
        more = None
        if args.against or args.by or args.plot or args.lm or recogniser.mode != "ctc":
            from extras.reports import additions

            more = additions.Additions(args, rows, recogniser)  # a mistake there costs no waiting

        # Beam search is plain Python, so it takes processes to use several cores.
        processes = ranks.cores() if recogniser.beam else 1
        with ranks.mapping(processes, "searching", "Try a narrower --beam.") as mapping:
            searching = beam_search if args.nbest else recogniser.searching  # which keeps them all
            recogniser = replace(recogniser, mapping=mapping, searching=searching)
            batches: Iterable[Listened] = listen(recogniser.trained, rows)
            if more and args.tune:
                recogniser, batches = more.tuned(recogniser)
            results = score(batches, recogniser, args.nbest or 1)
    if ranks.RANK != 0:
        return

    bad = [each.row for each in results if each.row.problem]
    if not any(each.seconds for each in results):
        raise UserError(manifest.too_many_bad([(row, row.problem) for row in bad], len(results)))
    for row in bad[:10]:
        warn(row.named(row.problem) + ".")
    if len(bad) > 10:
        warn(f"{len(bad) - 10:,} more rows have problems. See: prepare.py check")
    by_character = is_unspaced(rows.index.characters)
    if args.output:
        manifest.write(args.output, (_written(x, by_character, args.nbest) for x in results))
    figures = report(results, recogniser.trained, by_character)
    if more:
        figures |= more.report(results, recogniser)
    print(json.dumps(figures))


if __name__ == "__main__":
    command(main)
