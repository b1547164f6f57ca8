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

from console import ProgressBar, UserError, command, say
from runtime import flags

if __name__ == "__main__":
    command(flags.decode)  # --help and mistakes end here, before torch takes seconds to load

import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice, takewhile
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jiwer
import numpy as np
from torch import Tensor

import checkpoint
import data
from audio import SAMPLE_RATE
from checkpoint import Trained
from corpus import report
from corpus.index import Index
from corpus.selection import Selection
from model import Heard, ctc_losses
from runtime import ranks, workers
from text import BLANK, is_unspaced, scored_characters

if TYPE_CHECKING:
    from lm import Fusion

_LONGEST_SECONDS = 120  # for a loss, and so for rescoring: its table grows with the square of this
_TUNING_HOURS = 3  # of audio, for which --tune keeps the model's output in memory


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


class _Scorer(Protocol):
    """What adds to a text's score as it is spelt: an LM (`lm.Fusion`), or a list of hotwords."""

    start: Any  # a state, which is all that it has to remember of the text so far
    reach: float  # for its sake, the search tries tokens whose log-probability is this much lower

    def after(self, state: Any, spelling: str) -> tuple[Any, float]:
        """The state once these letters are added, and the change in the score."""

    def ending(self, state: Any) -> float:
        """The change if the text ends here."""

    def score(self, text: str) -> float:
        """All the changes together, for a whole text."""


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


_Frame = dict[int, float]  # the probabilities of its likely tokens, best first


def beam_search(
    log_probs: np.ndarray, spellings: list[str], beam: int, fusion: _Scorer | None = None,
    variants: bool = True,
) -> list[Hypothesis]:  # fmt: skip
    """The likeliest texts for (T, V), best first, by prefix beam search (Hannun et al., 2014).

    In each frame, `_grown` extends every prefix by the likely tokens, and `_best` keeps `beam` of
    the results. That is the whole search: the other lines only rescale, and skip hopeless work.

    `spellings` has what each token adds to a text, and `fusion` is an LM with its weights.
    Without `variants`, only the best text matters, and the beam is spent on finding it.
    """
    # Every text begins after a space, as a word does.
    prefixes = [_Prefix(" ", BLANK, 0.0, fusion.start if fusion else None, ending_in_blank=1.0)]
    # A product of many probabilities would round to 0. So they are kept relative to the best, both
    # the tokens' and the prefixes', and this is the log of all that they have been divided by.
    log_divisor = float(np.nansum(log_probs.max(1)))
    margin = 3 + math.log(beam)  # drop what is this far behind: less, the wider the beam
    reach = fusion.reach if fusion else 0.0

    for frame in _likely_tokens(log_probs, beam, reach):
        score_to_beat = prefixes[-1].score if len(prefixes) == beam else prefixes[0].score - margin
        divisor = prefixes[0].ending_in_blank + prefixes[0].ending_in_token
        log_divisor += math.log(divisor)
        # Allow 1 more, as several paths may add up to one prefix, and an LM may give a bonus.
        least_score = score_to_beat - 1 - reach
        grown = _grown(prefixes, frame, divisor, least_score, beam, spellings, fusion)
        prefixes = _best(grown, beam, margin, drops_twins=bool(fusion) and not variants)

    scores: dict[str, float] = {}
    for prefix in prefixes:  # several may spell one text, with different last tokens
        text, score = prefix.text.strip(), prefix.score + log_divisor
        if fusion:
            score += fusion.ending(prefix.lm_state)
        scores[text] = float(np.logaddexp(scores.get(text, -math.inf), score))
    hypotheses = [Hypothesis(text, score) for text, score in scores.items()]
    return sorted(hypotheses, key=attrgetter("score"), reverse=True)


def _grown(
    prefixes: list[_Prefix], frame: _Frame, divisor: float, least_score: float, beam: int,
    spellings: list[str], fusion: _Scorer | None,
) -> Iterable[_Prefix]:  # fmt: skip
    """Take every path one frame further. Each token leaves its prefix as it is, or lengthens it."""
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


def _best(
    prefixes: Iterable[_Prefix], beam: int, margin: float, drops_twins: bool
) -> list[_Prefix]:
    """At most `beam` of them, best first, and none that is over `margin` behind the best."""
    possible = []
    for prefix in prefixes:
        probability = prefix.ending_in_blank + prefix.ending_in_token
        if probability > 0:
            prefix.score = math.log(probability) + prefix.lm_score
            possible.append(prefix)
    possible.sort(key=attrgetter("score"), reverse=True)
    if drops_twins and len(possible) > beam:
        # Two prefixes that differ only further back than the LM can see have the same future. The
        # worse one will stay behind, so it gives up its place.
        best_twins: dict[tuple[Any, int], _Prefix] = {}
        for prefix in possible:
            best_twins.setdefault((prefix.lm_state, prefix.last_token), prefix)
        possible = list(best_twins.values())
    least_score = possible[0].score - margin
    return [prefix for prefix in possible[:beam] if prefix.score > least_score]


def _likely_tokens(log_probs: np.ndarray, beam: int, reach: float) -> Iterator[_Frame]:
    """For each frame, the few tokens that are worth trying, relative to the frame's best."""
    best = log_probs.max(1)
    least = best - math.log(4 * beam) - reach  # held-out speech gained nothing from the rest
    frames, tokens = np.divmod(np.flatnonzero(log_probs > least[:, None]), log_probs.shape[1])
    probabilities = np.exp((log_probs[frames, tokens] - best[frames]).astype(float))
    order = np.lexsort((-probabilities, frames))  # by frame, and best first within each
    candidates = list(zip(tokens[order].tolist(), probabilities[order].tolist(), strict=True))
    start = 0
    previous: _Frame = {}
    for count in np.bincount(frames).tolist():
        frame = dict(candidates[start : start + count])
        # Most frames have only one token, as a rule the blank. Heard again, it changes nothing.
        # A frame that is not a number has none.
        if count > 1 or (count and frame != previous):
            yield frame
        start, previous = start + count, frame


@dataclass(frozen=True)
class Search:
    """A model, and how its output becomes text. With no beam, the search is greedy."""

    trained: Trained
    mode: str = "ctc"  # or the name of the model's second head
    beam: int = 0
    fusion: "Fusion | None" = None
    mapping: Callable[..., Iterator[list[Hypothesis]]] = map  # or a pool's, to use more cores
    hotwords: frozenset[str] = frozenset()
    variants: bool = False  # are other texts than the best wanted too?

    @cached_property
    def scorer(self) -> _Scorer | None:
        if not self.hotwords:
            return self.fusion
        from extras.ngrams.hotwords import Boosted

        return Boosted(self.hotwords, self.fusion)

    def __call__(self, heard: Heard) -> Iterator[list[Hypothesis]]:
        """Each row's hypotheses, best first."""
        decoder, tokenizer = self.trained.model.decoder, self.trained.tokenizer
        if decoder and self.mode == "transducer":
            best = decoder.greedy(heard.encoded, heard.lengths)
        else:
            best = greedy(heard.log_probs, heard.lengths)
        greedy_texts = [tokenizer.decode(tokens) for tokens in best]
        if not self.beam:
            return ([Hypothesis(text)] for text in greedy_texts)

        log_probs = heard.log_probs.cpu().numpy()
        rows = [log_probs[row, :length] for row, length in enumerate(heard.lengths.tolist())]
        search = partial(
            beam_search, spellings=tokenizer.spellings, beam=self.beam, fusion=self.scorer,
            variants=self.variants or self.mode != "ctc",
        )  # fmt: skip
        found = self.mapping(search, rows)
        if self.mode == "ctc":
            return found
        return (
            self._rescored(heard, row, hypotheses, greedy_texts[row])
            for row, hypotheses in enumerate(found)
        )

    def _rescored(
        self, heard: Heard, row: int, found: list[Hypothesis], greedy_text: str
    ) -> list[Hypothesis]:
        """The same texts, and the greedy one, in the order that both heads together prefer."""
        from extras.heads.rescoring import rescore

        decoder, tokenizer = self.trained.model.decoder, self.trained.tokenizer.for_output
        if not decoder or heard.lengths[row] == 0:
            return found
        texts = [hypothesis.text for hypothesis in found]
        if greedy_text not in texts:
            texts.append(greedy_text)
        scores = rescore(decoder, heard, row, [tokenizer.encode(text) for text in texts])
        rescored = [
            Hypothesis(text, score + (self.scorer.score(text) if self.scorer else 0.0))
            for text, score in zip(texts, scores, strict=True)
            if score > -math.inf
        ]
        return sorted(rescored, key=attrgetter("score"), reverse=True) or found


def searching(
    trained: Trained, mode: str, beam: int | None, arpa: str | Path | None,
    lm_weight: float | None, word_bonus: float | None, hotwords: str | Path | None = None,
) -> Search:  # fmt: skip
    """The search that these flags ask for. `arpa` and `hotwords` are files."""
    if mode not in ("ctc", trained.head):
        raise UserError(f"this model has no {mode} head. Leave --mode out, or train --head {mode}.")
    fusion, phrases = None, frozenset[str]()
    if hotwords:
        from extras.ngrams.hotwords import read

        phrases = read(hotwords, trained.tokenizer)
    if arpa:
        import lm

        weight = flags.USUAL_LM_WEIGHT if lm_weight is None else lm_weight
        bonus = flags.BONUS_PER_WEIGHT * weight if word_bonus is None else word_bonus
        cased = not trained.tokenizer.normalize.enabled
        fusion = lm.Fusion(lm.load(arpa), weight, bonus, cased, phrases)
    elif lm_weight is not None or word_bonus is not None:
        raise UserError("--lm-weight and --word-bonus need a language model. Give one with --lm.")
    if not beam:
        beam = flags.USUAL_BEAM if fusion or phrases or mode == "attention" else 0
    return Search(trained, mode, beam, fusion, hotwords=phrases)


# Counting errors.


def count_errors(references: list[str], hypotheses: list[str]) -> Counter[str]:
    """Counts, which can be summed over batches and ranks. A mean of rates would be wrong."""
    words = jiwer.process_words(references, hypotheses)
    spelt = [scored_characters(reference) for reference in references]
    characters = jiwer.process_characters(spelt, [scored_characters(each) for each in hypotheses])
    return Counter(
        utterances=len(references),
        words=sum(len(reference.split()) for reference in references),
        substitutions=words.substitutions,
        deletions=words.deletions,
        insertions=words.insertions,
        characters=sum(map(len, spelt)),
        character_errors=characters.substitutions + characters.deletions + characters.insertions,
    )


@dataclass
class Scores:
    """How a model did on some rows."""

    counts: Counter[str] = field(default_factory=Counter)
    hypotheses: dict[int, list[Hypothesis]] = field(default_factory=dict)  # by row of the index
    problems: dict[int, str] = field(default_factory=dict)
    loss_sum: float = 0.0
    loss_seconds: float = 0.0  # of the audio that has a loss
    losses: dict[int, float] = field(default_factory=dict)  # by row, for a second of its audio

    @property
    def wer(self) -> float:
        errors = self.counts["substitutions"] + self.counts["deletions"] + self.counts["insertions"]
        return errors / max(self.counts["words"], 1)

    @property
    def cer(self) -> float:
        return self.counts["character_errors"] / max(self.counts["characters"], 1)

    @property
    def loss(self) -> float:
        """CTC's, for a second of audio."""
        return self.loss_sum / max(self.loss_seconds, 1e-9)

    def add(self, other: "Scores") -> None:
        self.counts.update(other.counts)
        self.hypotheses |= other.hypotheses
        self.problems |= other.problems
        self.losses |= other.losses
        self.loss_sum += other.loss_sum
        self.loss_seconds += other.loss_seconds

    def rates(self, cer_first: bool) -> str:
        wer, cer = f"WER {self.wer:.2%}", f"CER {self.cer:.2%}"
        return f"{cer}  {wer}" if cer_first else f"{wer}  {cer}"


# Scoring a corpus: the model listens to each batch, and then its output is searched and counted.


class _Output(NamedTuple):
    """What the model made of one batch."""

    rows: list[int]
    heard: Heard
    scores: Scores  # so far only its loss and its problems


def evaluate(
    trained: Trained, selection: Selection, readers: int = 0,
    interrupted: Callable[[], bool] = lambda: False,
) -> Scores:  # fmt: skip
    """Training's validation: every row by greedy search. With no `readers`, a thread reads."""
    with closing(_listen(trained, selection, readers)) as outputs:
        until_interrupted = takewhile(lambda _: not interrupted(), outputs)
        return _score(until_interrupted, selection.index, Search(trained))


def _listen(
    trained: Trained, selection: Selection, readers: int, every: int = 1
) -> Generator[_Output]:
    """Run the model on this rank's share of the batches, or on one in `every` of those."""
    seconds = 240 if trained.device.type == "cuda" else 40
    # The batches are cut with no regard to the ranks, so that any number of them scores the same.
    batches = list(data.scoring_batches(selection.index, selection.rows, seconds))
    batches = batches[ranks.RANK :: ranks.COUNT][::every]
    dataset = data.Scoring(selection.index, trained.tokenizer)
    with (
        data.loading(dataset, batches, readers, trained.device) as loaded,
        ProgressBar(len(batches), name="scoring", unit=" batches") as bar,
    ):
        for batch in dataset.mended(loaded if readers else workers.ahead(loaded)):
            heard = trained.model.hear(batch.waves, batch.sample_lengths)
            scores = _losses(heard, batch)
            # A row that could not be read has no frames, so its words count as deletions.
            heard = heard._replace(lengths=heard.lengths * batch.weights.long())
            yield _Output(batch.rows.tolist(), heard, scores)
            bar.update()


def _losses(heard: Heard, batch: data.Batch) -> Scores:
    scores = Scores(problems=batch.problems)
    if batch.sample_lengths.max() <= _LONGEST_SECONDS * SAMPLE_RATE:
        tokens = batch.tokens.to(heard.log_probs.device)
        losses = ctc_losses(heard.log_probs, heard.lengths, tokens, batch.token_lengths).cpu()
        counted = batch.weights.bool() & ~losses.isinf()  # a text may not fit its frames
        scores.loss_sum = losses[counted].sum().item()
        scores.loss_seconds = batch.sample_lengths[counted].sum().item() / SAMPLE_RATE
        for_a_second = losses * SAMPLE_RATE / batch.sample_lengths.clamp(min=1)
        for row, weight, loss in zip(batch.rows, batch.weights, for_a_second, strict=True):
            if weight:
                scores.losses[int(row)] = loss.item()
    return scores


def _score(outputs: Iterable[_Output], index: Index, search: Search, nbest: int = 1) -> Scores:
    """Every rank scores its share, and gets the sum of all."""
    total = Scores()
    for scores in ranks.gather(ranks.each(lambda: _score_share(outputs, index, search, nbest))):
        total.add(scores)
    return total


def _score_share(outputs: Iterable[_Output], index: Index, search: Search, nbest: int) -> Scores:
    normalize, mine = search.trained.tokenizer.normalize, Scores()
    for (rows, _, scores), found in _searched(outputs, search):
        said = {row: hypotheses[:nbest] for row, hypotheses in zip(rows, found, strict=True)}
        references = [normalize(index[row].text) for row in rows]
        counts = count_errors(references, [said[row][0].text for row in rows])
        mine.add(replace(scores, counts=counts, hypotheses=said))
    return mine


def _searched(
    outputs: Iterable[_Output], search: Search
) -> Iterator[tuple[_Output, Iterator[list[Hypothesis]]]]:
    """Each output with its search, begun a few batches ahead so that a pool always has work."""
    batches_ahead = ranks.cores() if search.beam else 0
    begun: deque[tuple[_Output, Iterator[list[Hypothesis]]]] = deque()
    for output in outputs:
        begun.append((output, search(output.heard)))
        if len(begun) > batches_ahead:
            yield begun.popleft()
    yield from begun


# The command.


def _tuned(search: Search, rows: Selection, outputs: list[_Output]) -> Search:
    """--tune: the same search, with the LM's weights that make the fewest errors here."""
    from extras.ngrams.tuning import tune

    def weighted(weight: float, bonus: float) -> Search:
        assert search.fusion
        return replace(search, fusion=search.fusion.weighted(weight, bonus))

    def error_rate(weight: float, bonus: float) -> float:
        scores = _score(outputs, rows.index, weighted(weight, bonus))
        return scores.cer if is_unspaced(rows.index.characters) else scores.wer

    return weighted(*tune(error_rate))


def _decode(rows: Selection, search: Search, tune: bool, nbest: int) -> tuple[Scores, Search]:
    """The scores, and the search that gave them."""
    readers = ranks.default_workers(search.trained.device)
    outputs: Iterable[_Output] = _listen(search.trained, rows, readers)
    if tune:
        every = max(1, math.ceil(rows.hours / _TUNING_HOURS / ranks.COUNT))
        kept = list(_listen(search.trained, rows, readers, every))
        search = _tuned(search, rows, kept)
        if every == 1:  # they are all there, so the model need not listen again
            outputs = kept
    return _score(outputs, rows.index, search, nbest), search


def _check_search(search: Search, rows: Selection, name: str) -> None:
    """Say or refuse all that can be known before the model runs."""
    tokenizer = search.trained.tokenizer
    if search.mode != "ctc" and search.beam and rows.longest_seconds > _LONGEST_SECONDS:
        problem = f"is over the {_LONGEST_SECONDS} s that a second head can rescore"
        raise UserError(f"{rows.longest.named(problem)}. Use --mode ctc, or transcribe.py.")
    if search.mode != search.trained.head:
        say(f"decoding with CTC. This model also has --mode {search.trained.head}.")
    report.warn_of_unknown(tokenizer, rows.index.characters)
    if search.fusion:
        texts = (tokenizer.normalize(row.text) for row in rows.sample(10_000))
        search.fusion.lm.report_unknown(texts, name)


def main(argv: list[str]) -> None:
    args = flags.decode(argv)
    device = ranks.device_named(args.device)
    with ranks.connected():
        trained = checkpoint.trained(args.run, device, args.chunk_ms)
        lm_flags = args.lm, args.lm_weight, args.word_bonus
        search = searching(trained, args.mode, args.beam, *lm_flags, args.hotwords)
        rows = report.rows_to_score(args)
        account = report.Report(args, rows, trained.tokenizer.normalize, count_errors)
        _check_search(search, rows, args.manifest)
        # Beam search is plain Python, so it takes processes to use several cores.
        processes = ranks.cores() if search.beam else 1
        with workers.mapping(processes, "searching", "Try a narrower --beam.") as mapping:
            search = replace(search, mapping=mapping, variants=bool(args.nbest))
            scores, search = _decode(rows, search, args.tune, args.nbest or 1)
    if ranks.RANK != 0:
        return

    if args.plot:
        from extras.pictures.search import draw

        spellings, beam = trained.tokenizer.spellings, search.beam or flags.USUAL_BEAM
        searcher = partial(beam_search, spellings=spellings, beam=beam, fusion=search.scorer)
        draw(args.plot, rows.index[rows.rows[0]], trained, searcher)
    result = {"wer": scores.wer, "cer": scores.cer, **scores.counts}
    if search.fusion:
        result |= {"lm_weight": search.fusion.weight, "word_bonus": search.fusion.bonus}
    account.conclude(result, scores.hypotheses, scores.problems, scores.losses)


if __name__ == "__main__":
    command(main)
