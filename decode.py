"""From log-probabilities to text, and from text to error rates.

Try: python decode.py runs/demo runs/demo/valid.jsonl

Shapes: B rows, T frames, V vocabulary.
"""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import jiwer
import torch
from torch import Tensor

import checkpoint
import data
import manifest
import ranks
from audio import FRAME_RATE, SAMPLE_RATE
from config import Parser
from console import ProgressBar, UserError, command, warn
from corpus import Selection, everything
from index import Index, open_index
from model import Model, ctc_losses, log_mels, spectrogram
from text import BLANK, Tokenizer, is_unspaced

_LONGEST_LOSS_FRAMES = 120 * FRAME_RATE  # CTC's table grows with the square of the length


def greedy(log_probs: Tensor, frame_lengths: Tensor) -> list[list[int]]:
    """Take the best token of each frame, merge repeats, then drop blanks."""
    best = log_probs.argmax(-1).cpu()  # (B, T); one copy, not one wait for the GPU per row
    # Merge before dropping: the blank in "l _ l" is what keeps both letters of "hello".
    merged = (
        row[:n].unique_consecutive() for row, n in zip(best, frame_lengths.tolist(), strict=True)
    )
    return [row[row != BLANK].tolist() for row in merged]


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
    hypotheses: dict[int, str] = field(default_factory=dict)  # by row of the index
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


@torch.inference_mode()
def _score(model: Model, tokenizer: Tokenizer, index: Index, batch: data.Batch) -> Scores:
    device = next(model.parameters()).device
    power, frames = spectrogram(batch.waves.to(device, non_blocking=True), batch.sample_lengths)
    log_probs, _, lengths = model(log_mels(power, frames), frames)  # (B, T, V)
    # An unreadable row says nothing, so its words count as deletions.
    said = greedy(log_probs, lengths * batch.weights.long())
    hypotheses = [tokenizer.decode(tokens) for tokens in said]
    references = [tokenizer.normalize(index[row].text) for row in batch.rows]
    by_row = dict(zip(batch.rows.tolist(), hypotheses, strict=True))
    scores = Scores(count_errors(references, hypotheses), by_row, batch.problems)
    if frames.max() <= _LONGEST_LOSS_FRAMES:
        losses = ctc_losses(log_probs, lengths, batch.tokens.to(device), batch.token_lengths).cpu()
        counted = batch.weights.bool() & ~losses.isinf()  # a transcript may not fit its frames
        scores.loss_sum = losses[counted].sum().item()
        scores.loss_seconds = batch.sample_lengths[counted].sum().item() / SAMPLE_RATE
    return scores


def evaluate(
    model: Model, tokenizer: Tokenizer, selection: Selection, workers: int = 0,
    interrupted: Callable[[], bool] = bool,
) -> Scores:  # fmt: skip
    """Score each row once, shared among the ranks, and give all of them the sum.

    It runs in float32, on batches that ignore the ranks, so the counts are the same on any number.
    """
    index, rows = selection.index, selection.rows
    on_gpu = next(model.parameters()).is_cuda
    batches = list(data.scoring_batches(index, rows, 240 if on_gpu else 40))[
        ranks.RANK :: ranks.COUNT
    ]
    mine, total = Scores(), Scores()
    with (
        data.loading(data.Scoring(index, tokenizer), batches, workers, on_gpu) as loaded,
        ProgressBar(len(batches), name="scoring", unit=" batches") as bar,
    ):
        for batch in loaded:
            if interrupted():
                break
            mine.add(_score(model, tokenizer, index, batch))
            bar.update()
    for scores in ranks.gather(mine):
        total.add(scores)
    return total


def warn_of_unknown(tokenizer: Tokenizer, characters: dict[str, int]) -> None:
    if unknown := tokenizer.unknown(characters):
        warn(
            f"the model cannot write {' '.join(unknown[:60])}, which its first training text did "
            "not have. They stay in the references, as errors. To add them, train with --init."
        )


def main(argv: list[str]) -> None:
    parser = Parser(description="Score a trained model on a manifest.")
    parser.add_argument("run", help="a run folder or a checkpoint")
    parser.add_argument("manifest", help="a manifest or a corpus folder")
    parser.add_argument("--data-root", help="audio paths start here, not at the manifest")
    parser.add_argument("--output", type=Path, help="write the rows, with pred_text, as JSON lines")
    parser.add_argument("--device", choices=("cpu", "cuda", "mps"), help="cuda if there is one")
    args = parser.read(argv)
    with ranks.joined(args.device) as device:
        saved = checkpoint.load(args.run)
        index = open_index([args.manifest], args.data_root)
        if args.output:
            manifest.check_output(args.output, [args.manifest, args.run, *index.sources])
        warn_of_unknown(saved.tokenizer, index.characters)
        model, workers = saved.model().to(device), ranks.default_workers(device)
        scores = evaluate(model, saved.tokenizer, everything(index), workers)
    if ranks.RANK > 0:
        return
    for row, problem in sorted(scores.problems.items()):
        warn(index[row].named(problem) + ".")
    if len(scores.problems) == len(index) and not any(scores.hypotheses.values()):
        raise UserError(f"no row of {args.manifest} could be read. Check it, and --data-root.")
    if args.output:
        said = sorted(scores.hypotheses.items())
        manifest.write(
            args.output, (index[row].fields() | {"pred_text": text} for row, text in said)
        )
    counts = scores.counts
    print(
        f"{scores.rates(is_unspaced(index.characters))}  ({counts['substitutions']} substitutions, "
        f"{counts['deletions']} deletions and {counts['insertions']} insertions in "
        f"{counts['words']} words)"
    )
    print(
        json.dumps(
            {"wer": scores.wer, "cer": scores.cer, **counts, "bad_rows": len(scores.problems)}
        )
    )


if __name__ == "__main__":
    command(main)
