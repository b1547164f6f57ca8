"""Whole runs in one process. Those of several ranks are in test_ranks.py."""

import gc
import inspect
import json
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    EFFECTS,
    SEED,
    SMALL,
    after_step,
    metric,
    on_each_step,
    read_lines,
    rows_of,
    settings_of,
    train,
    write_lines,
    write_tone,
)
from matplotlib.figure import Figure
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import audio
import augment
import data
import decode
import train as train_module
from config import PRESETS, Config
from console import UserError
from extras import synth
from harness import checkpoint, machine
from harness.loading import load
from harness.memory import worst_batch
from harness.models import build_model
from harness.progress import Progress
from model import BLOCKS, Framing


@pytest.mark.learning
def test_the_defaults_overfit_ten_clips_with_no_warning(speech, tmp_path, capsys):
    rows = sorted(rows_of(speech[0]), key=lambda row: row["duration"])[:10]
    path = write_lines(tmp_path / "ten.jsonl", rows)
    train(
        *SEED, "--train", path, "--valid", path, "--out", tmp_path / "run", "--patience", 1,
        "--valid-every", 40,
    )  # fmt: skip
    assert metric(tmp_path / "run", "wer")[-1] == 0
    assert capsys.readouterr().err.count("warning") == 1  # that it validates on the same utterances


def test_the_run_folder(trained):
    names = {"config.json", "metrics.jsonl", "curves.png", "best.pt", "last.pt", "previous.pt"}
    assert names <= {path.name for path in trained.iterdir()}
    lines = read_lines(trained / "metrics.jsonl")
    both = {"step", "seconds", "audio_hours"}
    of_steps = "epoch loss ctc_loss intermediate_loss grad_norm rows_by_rank lr audio_per_second"
    assert lines[0].keys() == both | set(of_steps.split())
    assert lines[-1].keys() == both | {"valid_loss", "wer", "cer"}
    assert (lines[0]["step"], lines[-1]["step"]) == (1, 200)
    assert torch.load(trained / "best.pt", weights_only=True)["format"] == 4
    assert json.loads((trained / "config.json").read_text())["warmup_steps"] == 20


def test_the_schedule_rises_holds_and_falls_and_pretrained_weights_wait():
    settings, progress = settings_of(warmup_steps=10, max_steps=100), Progress()
    groups = [{"params": [torch.ones(1)], "pretrained": each} for each in (False, True)]
    optimizer, rates = torch.optim.SGD(groups, lr=1.0), []
    scheduler = train_module.make_scheduler(optimizer, replace(settings, freeze_steps=5), progress)
    for progress.step in range(1, 101):  # noqa: B020
        rates.append(scheduler.get_last_lr())
        optimizer.step()
        scheduler.step()
    new, pretrained = np.array(rates).T
    assert new[[0, 9, 50, 75, 99]] == pytest.approx([0.1, 1, 1, 0.5, 0.02])
    assert pretrained[[0, 4, 5, 14, 75]] == pytest.approx([0, 0, 0.1, 1, 0.5])


def test_the_average_follows_its_closed_form(small, tmp_path, monkeypatch):
    history = []
    on_each_step(monkeypatch, lambda state, _: history.append(state.model.head.weight.data.clone()))
    train(*small, "--out", tmp_path, "--max-steps", 6)
    shares = torch.tensor([1.0, 10, 55, 220, 715, 2002])  # step n counts as (n + 8) choose 9
    expected = (torch.stack(history) * shares[:, None, None]).sum(0) / shares.sum()
    torch.testing.assert_close(checkpoint.load(tmp_path).weights["head.weight"], expected)


def test_the_demo_starts_afresh_each_time(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(synth.make_corpus, "__defaults__", (20, 5))
    for steps in 3, 2:
        train("--max-steps", steps, "--log-every", 1)
        assert metric(Path("runs/demo"), "step") == [*range(1, steps + 1), steps]
    assert len(read_lines("runs/demo/valid.jsonl")) == 5 and "synthetic" in capsys.readouterr().err


@pytest.mark.parametrize("speakers", [20, 2])
def test_with_no_valid_rows_are_held_out(speech, tmp_path, capsys, speakers):
    rows = [row | {"speaker": str(n % speakers)} for n, row in enumerate(rows_of(speech[0]))]
    train(
        *SMALL, "--train", write_lines(tmp_path / "m.jsonl", rows), "--out", tmp_path, "--epochs", 1
    )
    held = read_lines(tmp_path / "valid.jsonl")
    assert 3 <= len(held) <= 9 and sum(map(sum, metric(tmp_path, "rows_by_rank"))) == 60 - len(held)
    theirs = [row for row in rows if row["speaker"] in {row["speaker"] for row in held}]
    assert (len(theirs) == len(held)) == (speakers == 20)
    assert "held out" in capsys.readouterr().err


def test_a_dry_run_writes_no_run(small, tmp_path, capsys):
    train(*small, "--out", tmp_path, "--dry-run")
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]
    assert "steps of 8 s" in capsys.readouterr().err


def test_subsampling_falls_back_where_tokens_would_not_fit(speech, tmp_path, capsys):
    rows = [row | {"text": ("ab " * 99)[: int(15 * row["duration"])]} for row in rows_of(speech[0])]
    train(
        *SMALL, "--train", write_lines(tmp_path / "m.jsonl", rows), "--out", tmp_path,
        "--preset", "small", "--dry-run",
    )  # fmt: skip
    assert "subsampling by 4: by 8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--encoder", "transfomer"], "Did you mean transformer"),
        (["--shard-window", 2], "prepare.py shard"),
        (["--out", ""], "needs --out"),
    ],
)
def test_mistakes(small, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(*small, "--out", tmp_path, *flags)


@pytest.mark.parametrize(
    "flags",
    [
        ["--precision", "fp16"],
        ["--precision", "bf16"],
        ["--optimizer", "adamw", "--tokens", "bpe", "--encoder", "transformer"],
    ],
)
@pytest.mark.learning
def test_other_ways_to_train_learn(speech, tmp_path, capsys, flags):
    """On three utterances, which need no time on CTC's plateau, and give comparable losses."""
    rows = sorted(rows_of(speech[0]), key=lambda row: row["duration"])[:3]
    path = write_lines(tmp_path / "m.jsonl", rows)
    more = ["--max-steps", 45, "--micro-seconds", 3, "--augment", "none", "--lr", 0.02]
    more += ["--layers", 1]
    train(*SMALL, *SEED, "--train", path, "--valid", speech[1], "--out", tmp_path, *more, *flags)
    losses = metric(tmp_path, "loss")
    assert losses[-1] < 0.3 * losses[0]
    if "fp16" in flags:  # the scaler backed off, which is routine
        assert None in metric(tmp_path, "grad_norm") and "not finite" not in capsys.readouterr().err


def test_float16_gives_the_gradient_of_float32(small, tmp_path, monkeypatch):
    scaler = torch.GradScaler
    monkeypatch.setattr(torch, "GradScaler", lambda *a, **k: scaler(*a, init_scale=64, **k))
    for precision in "fp32", "fp16":
        train(
            *small, "--out", tmp_path / precision, "--max-steps", 1, "--dropout", 0,
            "--precision", precision,
        )  # fmt: skip
    assert metric(tmp_path / "fp16", "grad_norm") == pytest.approx(
        metric(tmp_path / "fp32", "grad_norm"), rel=0.02
    )


def test_without_a_compiler_one_line_says_so(small, tmp_path, monkeypatch, capsys):
    def failing(graph, inputs):
        raise RuntimeError("no C++ compiler\nand a long story")

    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **k: real(function, backend=failing, **k)
    )
    train(*small, "--out", tmp_path, "--max-steps", 2, "--compile", "on")
    err = capsys.readouterr().err
    assert err.count("the compiler cannot run") == 1 and "long story" not in err
    train(*small, "--out", tmp_path / "plain", "--max-steps", 2)
    assert metric(tmp_path, "loss") == metric(tmp_path / "plain", "loss")


def test_compiled_blocks_with_accumulation_give_the_same_losses(
    small, tmp_path, monkeypatch, capsys
):
    real, compiled = torch.compile, []

    def whole(function, **options):
        compiled.append(function)
        return real(function, backend="aot_eager", fullgraph=True, **options)

    monkeypatch.setattr(torch, "compile", whole)
    for mode in "off", "on":
        train(
            *small, "--out", tmp_path / mode, "--max-steps", 3, "--micro-seconds", 4,
            "--dropout", 0, "--compile", mode,
        )  # fmt: skip
    assert len(compiled) == 2 and "without it" not in capsys.readouterr().err
    assert metric(tmp_path / "on", "loss") == pytest.approx(
        metric(tmp_path / "off", "loss"), rel=1e-4
    )


class NoStrayTensors(TorchDispatchMode):
    """Fails on a copy to the device that may block, and on work that mixes devices."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, tensors = (
            kwargs or {},
            [arg for arg in args if isinstance(arg, torch.Tensor) and arg.ndim],
        )
        assert len({tensor.device for tensor in tensors}) <= 1, function
        if (
            function is torch.ops.aten._to_copy.default
            and args[0].is_cpu
            and str(kwargs.get("device")) == "meta"
        ):
            callers = [each.function for each in inspect.stack(0)]
            assert kwargs.get("non_blocking") and "to_device" in callers  # which pins it first
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    "encoder, head",
    [*((name, "ctc") for name in BLOCKS), ("conformer", "attention"), ("conformer", "transducer")],
)
def test_a_step_waits_only_in_ctc_losses_and_for_the_norm(encoder, head, tmp_path, monkeypatch):
    """A meta tensor has no values, so any other wait for one raises."""
    device, source = torch.device("meta"), write_tone(tmp_path / "noise.wav")
    texts = [
        name + f"[p=0.7{f',source={source}' * bool(effect.source)}]"
        for name, effect in EFFECTS.items()
        if effect.domain not in ("encoder", "context")
    ]
    entries = augment.parse(texts if (encoder, head) == ("conformer", "ctc") else ["none"])
    part = worst_batch(entries, 4, 96, Framing(640))
    part.draws = part.draws._replace(entries=entries)
    part.global_batch = data.GlobalBatch(0, 0, 9, 0, part.ids, 4.0)
    config = settings_of(max_steps=9, encoder=encoder, head=head, width=16, layers=1, subsampling=4)
    model = build_model(config, 10)
    assert train_module.make_optimizers(model, config)[0].defaults["fused"]
    monkeypatch.setattr(torch.optim, "AdamW", lambda *_, **__: None)  # no meta kernel, as ctc_loss
    _, muon = train_module.make_optimizers(model.to(device), config)
    calls = []

    def ctc_loss(x, tokens, lengths, token_lengths, blank):
        calls.append((type(lengths), type(token_lengths)))  # tensors would cost a wait more
        return x.sum((0, 2)), None

    monkeypatch.setattr(torch, "_ctc_loss", ctc_loss)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # nor has meta this
    monkeypatch.setattr(torch.Tensor, "isfinite", lambda _: calls.append("the norm") or True)
    rest = [muon], torch.GradScaler("cpu", enabled=False), config
    train_module.train_step(model, [part], *rest)  # fills the caches of filters
    calls.clear()
    with NoStrayTensors():
        figures = train_module.train_step(model, [part, replace(part)], *rest)
    assert calls == [(list, list), (list, list), "the norm"]
    assert {"loss", "grad_norm"} < figures.keys() and all(x.is_meta for x in figures.values())


class PlannedShapes(TorchFunctionMode):
    """The shapes of the calls for which a GPU makes a plan, or chooses a kernel."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("scaled_dot_product_attention", "conv2d", "fft_rfft"):
            shapes = (arg.shape for arg in args if isinstance(arg, torch.Tensor))
            self.seen.add((function.__name__, *shapes))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "preset, head",
    [*((preset, "attention") for preset in PRESETS), ("tiny", "ctc"), ("tiny", "transducer")],
)
def test_on_a_gpu_attention_is_fused_and_a_bucket_has_one_shape(preset, head, monkeypatch):
    config = settings_of(preset=preset, head=head, layers=1, subsampling=4)
    model = build_model(config, 10).to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "_ctc_loss", lambda x, *_: (x.sum((0, 2)), None))
    entries, found = augment.parse(config.augment), []
    for samples, tokens in (9000, 3), (12000, 11):
        rows = [data.Utterance(torch.rand(samples), [1] * tokens)] * 2
        draws = augment.draw(entries, augment.hash_keys(0, tokens, np.arange(2)), 0)
        batch = replace(data.collate(rows), draws=draws, boundary=192)
        with PlannedShapes() as mode:
            train_module.summed_losses(model, batch, config)
        found.append(mode.seen)
    sizes = {q[-1] for name, q, *_ in found[0] if name == "scaled_dot_product_attention"}
    assert found[0] == found[1] and sizes and all(size % 8 == 0 for size in sizes)


@pytest.mark.parametrize(
    ("steps", "kind", "asked", "compiles"),
    [
        (100_000, "cuda", {}, True),
        (2_000, "cuda", {}, False),  # there are several buckets
        (100_000, "cpu", {}, False),
        (100_000, "cuda", {"compile": "off"}, False),
        (100_000, "cuda", {"pretrained": "owner/name"}, False),
        (2, "cpu", {"compile": "on"}, True),
    ],
)
def test_only_a_long_run_on_a_gpu_compiles(steps, kind, asked, compiles):
    assert machine.should_compile(Config(**asked), kind, steps, shapes=5) == compiles


@pytest.mark.parametrize(
    "has_bf16, asked, expected",
    [
        (True, {}, "bf16"),
        (False, {}, "fp32"),
        (True, {"precision": "fp32"}, "fp32"),
        (True, {"pretrained": "owner/name"}, "fp32"),
    ],
)
def test_a_cpu_uses_bfloat16_only_where_that_is_faster(monkeypatch, has_bf16, asked, expected):
    monkeypatch.setattr(machine, "has_bfloat16", lambda device: has_bf16)
    assert machine.choose_precision(Config(**asked), torch.device("cpu")) == expected


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")
def test_memory_children_and_files_stay_level(speech, tmp_path, monkeypatch, readers):
    seen = []

    def watching(state, _):
        if state.progress.number == 0 and state.progress.epoch in (8, 29):
            gc.collect()
            kilobytes = int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])
            seen.append(
                (
                    kilobytes,
                    len(os.listdir("/proc/self/fd")),
                    len(multiprocessing.active_children()),
                )
            )

    on_each_step(monkeypatch, watching)
    path, before = (
        write_lines(
            tmp_path / "m.jsonl", sorted(rows_of(speech[0]), key=lambda row: row["duration"])[:3]
        ),
        multiprocessing.active_children(),
    )
    train(
        *SMALL, "--train", path, "--valid", path, "--out", tmp_path, "--layers", 1,
        "--augment", "speed", "--batch-seconds", 4, "--epochs", 30, "--valid-every", 4,
        "--workers", 1,
    )  # fmt: skip
    early, late = seen
    assert late[0] - early[0] < 18_000 and late[1] <= early[1] + 12 and late[2] == early[2]
    assert multiprocessing.active_children() == before


def test_a_forks_loss_is_trained_on_logged_and_drawn(small, tmp_path, monkeypatch, curves):
    def losses(model, batch, settings, real=train_module.losses):
        pull = (model.head.bias - 5).square().mean().expand(len(batch.waves))
        return real(model, batch, settings) | {"mine": 100 * pull}

    monkeypatch.setattr(train_module, "losses", losses)
    train(*small, "--out", tmp_path, "--max-steps", 4, "--micro-seconds", 4, "--head", "attention")
    names = [f"{name}_loss" for name in ("ctc", "intermediate", "decoder", "mine")]
    parts = np.array([metric(tmp_path, name) for name in names])
    assert parts.min() > 0 and metric(tmp_path, "loss") == pytest.approx(parts.sum(0), rel=1e-5)
    biases = [
        checkpoint.load(tmp_path / x).weights["head.bias"] for x in ("previous.pt", "last.pt")
    ]
    assert (biases[1] > biases[0]).all()

    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    curves(read_lines(tmp_path / "metrics.jsonl"), tmp_path / "curves.png")
    drawn = {line.get_label(): line.get_ydata() for line in figures[0].axes[0].lines}
    assert drawn.keys() == {"loss", "validation", *names}
    assert np.array([drawn[name] for name in names]) == pytest.approx(parts)


def test_with_no_intermediate_weight_the_loss_is_plain_ctc(small, tmp_path, monkeypatch):
    expected, step = [], train_module.train_step

    def watching(model, micro_batches, *rest):
        [batch] = micro_batches
        with torch.no_grad():
            output, _ = model(
                batch.waves, batch.sample_lengths, batch.tokens, batch.token_lengths, batch.augment
            )
        inputs = output.log_probs.transpose(0, 1), batch.tokens, output.lengths, batch.token_lengths
        by_row = torch.nn.functional.ctc_loss(*inputs, reduction="none")
        expected.append((by_row @ batch.weights).item() / batch.global_batch.seconds)
        return step(model, micro_batches, *rest)

    monkeypatch.setattr(train_module, "train_step", watching)
    train(*small, "--out", tmp_path, "--max-steps", 3, "--intermediate-weight", 0)
    assert metric(tmp_path, "loss") == metric(tmp_path, "ctc_loss") == pytest.approx(expected)
    assert metric(tmp_path, "intermediate_loss") == []


def state_of_the_process():
    return {
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()),
        "denormals": (sys.float_info.min / 2, (torch.tensor(1e-38) / 100).item()),
        "handlers": [signal.getsignal(number) for number in signal.Signals],
        "blocked": os.name == "posix" and signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "children": multiprocessing.active_children(),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled()),
        "environment": dict(os.environ),
    }


@pytest.mark.parametrize("in_a_thread", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_from_python_it_gives_the_model_and_leaves_the_process_as_it_was(
    speech, tmp_path, monkeypatch, readers, in_a_thread, fails
):
    size = {"layers": 1, "width": 8, "max_steps": 3, "workers": 1, "device": "cpu"}
    config = Config(train=(speech[0],), valid=(speech[1],), out=tmp_path, **size)

    def call():
        before = state_of_the_process()
        with pytest.raises(ZeroDivisionError) if fails else nullcontext():
            weights = train_module.train(config).model.state_dict()
        assert state_of_the_process() == before
        if not fails:
            saved = checkpoint.load(tmp_path / "best.pt").weights
            assert all(weights[name].equal(saved[name]) for name in saved)

    after_step(monkeypatch, 2 if fails else 0, lambda _: 1 / 0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result() if in_a_thread else call()


def test_a_path_is_read_and_a_tensor_is_searched(trained, speech):
    recogniser, path = load(trained, device="cpu"), rows_of(speech[0])[0]["audio_filepath"]
    wave = audio.read(Path(path))
    assert wave.equal(audio.read(path)) and wave.equal(audio.read(audio.Clip(path)))
    log_probs = recogniser.model.infer(wave[None], torch.tensor([len(wave)])).log_probs[0]
    found, expected = (
        decode.beam_search(each, recogniser.tokenizer.spellings, 4)
        for each in (log_probs.clone().requires_grad_(), log_probs.numpy())
    )
    assert found == expected and found[0].text


def test_a_loss_may_begin_in_mid_run(small, tmp_path, monkeypatch):
    plain, calls = train_module.losses, []

    def losses(*arguments):
        named = plain(*arguments)
        calls.append(1)
        return named | ({"late": 0 * named["ctc"]} if len(calls) > 2 else {})

    monkeypatch.setattr(train_module, "losses", losses)
    train(*small, "--max-steps", 4, "--log-every", 4, "--out", tmp_path)
    assert metric(tmp_path, "late_loss") == [0]
