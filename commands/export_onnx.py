"""The exported folder, which changes only once onnxruntime has agreed with PyTorch."""

import shutil
import tempfile
from pathlib import Path

import torch
from onnxruntime import InferenceSession, SessionOptions
from torch import Tensor

import audio
import console
import outputs
from console import ProgressBar, UserError, say, warn
from decode import Errors, Trained, count_errors, greedy
from extras import onnx_writing
from extras.decoders.search import require_ctc
from extras.onnx_forms import Chunked, Whole
from extras.recordings.windows import window_seconds
from harness import checkpoint
from harness.layout import folder_of, is_published
from harness.loading import load
from harness.start import valid_rows
from text import Tokenizer

_FULL, _SMALL, _TOKENS = "model.onnx", "model.int8.onnx", "tokens.txt"
_MOST_BYTES = 2_000_000_000  # of one ONNX file
_CHECKED_SECONDS, _LONGEST_SECONDS = 900, 60
_MOST_DIFFERENCE = 0.02  # in any token's probability
_MOST_INT8_LOSS = 0.005  # in WER


def _token_list(tokenizer: Tokenizer) -> str:
    """A published model may have tokens that write nothing, and each needs a name."""
    # The runtime takes a list whose highest letter is like ƙ for bytes. The last, which no model
    # writes, is higher.
    pieces = ["<blank>", *tokenizer.pieces()[1:], "<⁇>"]
    return "".join(f"{piece or f'<{token}>'} {token}\n" for token, piece in enumerate(pieces))


def _validation(run: str, tokenizer: Tokenizer) -> list[tuple[Tensor, str]]:
    """The audio and the text of the run's validation utterances, as far as they are still there."""
    if is_published(run):
        return []
    valid = valid_rows(checkpoint.load(run).config, folder_of(run))
    if not valid:
        return []
    wanted = max(round(len(valid.ids) * _CHECKED_SECONDS / max(3600 * valid.hours, 1)), 1)
    rows, passed_over = [], []
    for row in valid.sample(wanted):
        try:
            if row.problem or (row.duration or 0) > _LONGEST_SECONDS:
                raise audio.BadAudio(row.problem or f"is over {_LONGEST_SECONDS} s long")
            rows.append((audio.read(row.clip), tokenizer.normalize(row.text)))
        except audio.BadAudio as error:
            passed_over.append(row.named(str(error)))
    if passed_over:
        warn(
            f"{len(passed_over):,} validation utterances are not checked, such as {passed_over[0]}."
        )
    return rows


def _log_probs(trained: Trained, wave: Tensor) -> Tensor:
    output = trained.model.infer(wave[None], torch.tensor([len(wave)]))
    return output.log_probs[0, : output.lengths[0]]


def _checked(
    trained: Trained, form: Whole | Chunked, folder: Path, rows: list[tuple[Tensor, str]]
) -> dict[str, Errors]:
    """The scores of PyTorch and of each file. Raises if the float one computes something else."""
    options = SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the three take turns
    sessions = {name: InferenceSession(folder / name, options) for name in (_FULL, _SMALL)}
    repeats = max(trained.model.encoder.framing.hop_samples // form.frame_samples, 1)
    generator = torch.Generator().manual_seed(0)
    noises = [0.1 * torch.rand(samples, generator=generator) - 0.04 for samples in (9000, 70_001)]
    for wave in *noises, *(wave for wave, _ in rows[:5]):
        expected = _log_probs(trained, wave).exp()
        found = torch.from_numpy(form.run(sessions[_FULL], wave, False)[::repeats]).exp()
        if found.shape != expected.shape or not (found - expected).abs().max() < _MOST_DIFFERENCE:
            raise UserError(
                "the exported model does not compute what PyTorch does, so it is not kept. If "
                "you have changed the model, look for Python code that depends on a length."
            )

    scores = {name: Errors() for name in ("PyTorch", *sessions)}
    with ProgressBar(len(rows), name="checking", unit=" utterances") as bar:
        for wave, text in rows:
            by_file = {name: torch.from_numpy(form.run(x, wave)) for name, x in sessions.items()}
            for name, log_probs in (by_file | {"PyTorch": _log_probs(trained, wave)}).items():
                [tokens] = greedy(log_probs[None], torch.tensor([len(log_probs)]))
                scores[name] += count_errors([text], [trained.tokenizer.decode(tokens)])
            bar.update()
    return scores


def _check_before(trained: Trained, form: Whole | Chunked, run: str) -> None:
    require_ctc(trained, "an ONNX file")
    size = sum(weight.nbytes for weight in trained.model.encoder.parameters())
    if size > _MOST_BYTES:
        raise UserError(
            f"{run} has {size / 1e9:.1f} GB of weights, and an ONNX file holds 2. Teach a small "
            "model from it (transcribe.py --format manifest, then train.py), and export that."
        )
    if trained.head != "ctc":
        say(f"exporting the CTC branch. The {trained.head} head is left out.")
    hop_samples = trained.model.encoder.framing.hop_samples
    if hop_samples % form.frame_samples:
        factor = hop_samples / form.frame_samples / max(hop_samples // form.frame_samples, 1)
        warn(f"the runtime assumes other frames, so multiply its word times by {factor:g}.")


def _report(folder: Path, scores: dict[str, Errors], usage: str, steps: int) -> None:
    count = scores["PyTorch"].utterances
    for name, each in scores.items():
        size = f"{(folder / name).stat().st_size / 1e6:,.1f} MB" if name in (_FULL, _SMALL) else ""
        print(f"{name:16}{size:>11}  {each if count else ''}".rstrip())
    if not count:
        print("No validation utterances were found, so it was compared with PyTorch only on noise.")
    else:
        print(f"Those rates are on {count:,} validation utterances.")
    if scores[_FULL].wer != scores["PyTorch"].wer:
        print("The files got the audio as the runtime gives it, with its loudness changed.")
    advised = _FULL if scores[_SMALL].wer > scores[_FULL].wer + _MOST_INT8_LOSS else _SMALL
    if advised == _FULL:
        warn(f"{_SMALL} makes more errors on these utterances. Prefer {_FULL} where there is room.")
    print("\nTo run it, after `pip install sherpa-onnx soundfile`:\n")
    print(usage.format(model=str(folder / advised), tokens=str(folder / _TOKENS), steps=steps))


def write(run: str, folder: Path, chunk_ms: int | None, overwrite: bool) -> None:
    if folder.is_file() or (folder.suffix == ".onnx" and not folder.is_dir()):
        raise UserError(f"{folder} must be a folder, as there are three files. Try exported/.")
    trained = load(run, device="cpu", chunk_ms=chunk_ms).recogniser.trained
    form = Chunked(trained.model) if chunk_ms else Whole(trained.model)
    _check_before(trained, form, run)
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / name for name in (_FULL, _SMALL, _TOKENS)]
    outputs.check(paths, overwrite)

    rows = _validation(run, trained.tokenizer)
    say("tracing the model, which takes up to a few minutes")
    with console.filling(folder), tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        drafts = Path(scratch)
        onnx_writing.write(form, drafts / _FULL, drafts / _SMALL)
        (drafts / _TOKENS).write_bytes(_token_list(trained.tokenizer).encode())
        scores = _checked(trained, form, drafts, rows)
        with outputs.write_all(paths) as files:
            for path, file in zip(paths, files, strict=True):
                with (drafts / path.name).open("rb") as draft:
                    shutil.copyfileobj(draft, file)
    # In fifths of a second, the most that transcribe.py takes at once.
    _report(folder, scores, form.usage, steps=round(7.5 * window_seconds(trained)))
