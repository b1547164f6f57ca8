import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import launch
import numpy as np
import soundfile
import torch

import augment
import train as train_module
from config import Config, choose_model_size, choose_schedule
from extras.augmentation import effects  # noqa: F401, as importing declares them
from harness import checkpoint, decode_command
from harness.run import Run

ROOT = Path(__file__).resolve().parent.parent
SOURCES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("*.py", "harness/*.py", "commands/*.py", "extras/**/*.py")
    for path in ROOT.glob(pattern)
]
SMALL = ["--layers", 2, "--width", 16, "--batch-seconds", 8, "--log-every", 1, "--device", "cpu"]
SMALL += ["--precision", "fp32"]  # so that losses can be compared closely, on any processor
EFFECTS = augment.EFFECTS
# For the tests that depend on what a model learns. `make seeds` tries them with several.
SEED = ["--seed", os.environ.get("PLAINASR_TEST_SEED", "0")]
TIME_LIMIT = 240
TINY = {
    "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24,
    "conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2,
    "vocab_size": 8, "pad_token_id": 6,
}  # fmt: skip
LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
STRIDES = {"conv_dim": [8] * 2, "conv_kernel": [30, 8], "conv_stride": [20, 6]}
VARIANTS = {
    "wav2vec2-base": ("Wav2Vec2", {}, True),
    "xls-r": ("Wav2Vec2", LARGE | {"conv_bias": True}, True),
    "hubert-base": ("Hubert", {"feat_proj_layer_norm": False}, False),
    "hubert-large": ("Hubert", LARGE | {"conv_bias": True}, True),
    "wavlm-base": ("WavLM", {"num_buckets": 16, "max_bucket_distance": 20}, False),
    "wavlm-large": ("WavLM", LARGE, True),
    "other strides": ("Wav2Vec2", STRIDES, True),
}  # fmt: skip
VOCABULARY = {"|": 0, "E": 1, "O": 2, "N": 3, "'": 4, "[UNK]": 5, "[PAD]": 6}


def train(*flags):
    train_module.main([str(flag) for flag in flags])


def decoded(capsys, *flags):
    """The JSON that decode.py ends with, and all that it printed."""
    capsys.readouterr()
    decode_command.main([str(flag) for flag in flags])
    out, err = capsys.readouterr()
    return json.loads(out.splitlines()[-1]), out + err


def on_each_step(patch, action):
    """`action(state, micro_batches)` follows each step of the optimizers."""

    def record_step(run, state, micro_batches, metrics, real=Run.record_step):
        action(state, micro_batches)
        real(run, state, micro_batches, metrics)

    patch.setattr(Run, "record_step", record_step)


def after_step(patch, number, action):
    """`action` is given the model."""
    on_each_step(patch, lambda state, _: state.progress.step == number and action(state.model))


def step_of(path):
    return checkpoint.load(path).training["progress"]["step"]


def settings_of(**asked):
    """As they would be filled in for an hour of speech."""
    return choose_schedule(choose_model_size(Config(out="run", **asked), 1, 1), 1, 100)


def copy_source(folder, *left_out):
    """The checkout's code, as a fork would have it."""
    ignored = ".*", "__pycache__", "runs", "data", "build", "*.egg-info", "tests", "docs", "bench"
    ignore = shutil.ignore_patterns(*ignored, *left_out)
    return shutil.copytree(ROOT, folder, ignore=ignore, dirs_exist_ok=True)


def patch_source(folder, diff):
    """Apply edits that each have a `--- FILE` line, and return the files. Each must fit once."""
    edits = re.findall(r"^--- (.*)\n((?:(?!--- ).*\n)+)", diff, re.M)
    for name, body in edits:
        old, new = (
            "".join(line[1:] for line in body.splitlines(True) if line[0] != other)
            for other in "+-"
        )
        source = (folder / name).read_text("utf-8")
        assert source.count(old) == 1, (name, old)
        (folder / name).write_text(source.replace(old, new), "utf-8")
    return {name for name, _ in edits}


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def rows_of(manifest):
    """With absolute paths, so that they can be written anywhere."""
    return [
        row | {"audio_filepath": str(manifest.parent / row["audio_filepath"])}
        for row in read_lines(manifest)
    ]


def metric(out, name):
    return [line[name] for line in read_lines(out / "metrics.jsonl") if name in line]


def tone(hz=1000.0, seconds=1.0, rate=16000, level=0.5):
    return (level * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate)).astype("f4")


def write_tone(path, seconds=1.0, hz=1000.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, tone(hz, seconds), 16000)
    return path


def encode(path, wave, rate, codec, container=None, piped=False, video=False):
    """(S,) or (S, channels) by FFmpeg. Into a pipe, it cannot go back to put in the length."""
    import av

    samples = np.asarray(wave, "f4").reshape(len(wave), -1)
    layout = ["mono", "stereo"][samples.shape[1] - 1]
    with open(path, "wb") as file:
        sink = SimpleNamespace(write=file.write) if piped else file
        with av.open(sink, "w", container) as output:
            sound = output.add_stream(codec, rate, layout=layout)
            if codec == "libmp3lame":
                sound.codec_context.qscale = True  # a variable rate
            if video:
                picture = output.add_stream("mpeg4", 1, width=16, height=16)
                for _ in range(len(wave) // rate):
                    output.mux(picture.encode(av.VideoFrame(16, 16, "yuv420p")))
                output.mux(picture.encode())
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
            frame.rate, frame.pts = rate, 0
            output.mux(sound.encode(frame) + sound.encode())
    return path


def peak_hz(wave, rate=16000):
    wave = np.asarray(wave)
    return np.abs(np.fft.rfft(wave * np.hanning(len(wave)))).argmax() * rate / len(wave)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(script, *flags, ranks=0, launcher=(), cwd=ROOT, **environment):
    """A real process, under torchrun if `ranks` is given."""
    words = [sys.executable]
    if ranks:
        launcher = launcher or ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        words += ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *launcher]
    return subprocess.Popen(
        [str(word) for word in [*words, ROOT / script, *flags]],
        cwd=cwd,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(process, status=0):
    """Its output and its errors. A process that hangs fails the test."""
    try:
        out, err = process.communicate(timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        process.terminate()  # torchrun ends its ranks
        raise
    assert process.returncode == status, err[:4000]
    return out, err


def run(script, *flags, status=0, ranks=0, cwd=ROOT, **environment):
    """The same as `finish(start(...))`, seconds sooner: the ranks are forked, with no torchrun."""
    if os.name != "posix":
        return finish(start(script, *flags, ranks=ranks, cwd=cwd, **environment), status)
    words, environment = [str(flag) for flag in flags], os.environ | environment
    if ranks:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        environment |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    places = [dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(ranks)] or [{}]
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "out"), Path(folder, "err")
        for path in streams:
            path.touch()
        processes = [
            launch.forked(str(ROOT / script), words, cwd, environment | place, folder)
            for place in places
        ]
        for process in processes:
            process.join(TIME_LIMIT / len(processes))
        statuses = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        out, err = (path.read_text("utf-8") for path in streams)
    assert set(statuses) == {status}, (statuses, err[:2000], err[-2000:])
    return out, err


def saved_by_transformers(folder, variant="wav2vec2-base", kind="ForCTC"):
    import transformers  # slow, and few tests need it

    family, options, normalises = VARIANTS[variant]
    torch.manual_seed(0)
    model = getattr(transformers, family + kind)(
        getattr(transformers, family + "Config")(**TINY | options)
    )
    for weight in model.parameters():  # as initialised, biases are 0 and attention is flat
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=normalises).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps(VOCABULARY))
    return model.eval()


PIECES = ["<unk>", "▁t", "on", "▁on", "ee", "▁", *"abcdefghijklmnopqrstuvwxyz'"]


def saved_with_mels(folder, family, **saving):
    """A small random Parakeet or Whisper. Whisper has positions for only 2 s."""
    import transformers

    torch.manual_seed(0)
    if family == "parakeet":
        size = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
        size |= {"intermediate_size": 24, "subsampling_conv_channels": 4}
        config = transformers.ParakeetCTCConfig(
            vocab_size=len(PIECES) + 1, pad_token_id=len(PIECES), encoder_config=size
        )
        model, extractor = (
            transformers.ParakeetForCTC(config),
            transformers.ParakeetFeatureExtractor(),
        )
    else:
        config = transformers.WhisperConfig(
            d_model=16, encoder_layers=3, decoder_layers=1, encoder_attention_heads=2,
            decoder_attention_heads=2, encoder_ffn_dim=24, decoder_ffn_dim=8, num_mel_bins=128,
            max_source_positions=100,
        )  # fmt: skip
        model = transformers.WhisperForConditionalGeneration(config)
        extractor = transformers.WhisperFeatureExtractor(128, chunk_length=2)
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            weight += 0.2 * (torch.rand_like if "running_var" in name else torch.randn_like)(weight)
    model.save_pretrained(folder, **saving)
    extractor.save_pretrained(folder)
    tokens = {"model": {"vocab": {piece: token for token, piece in enumerate(PIECES)}}}
    tokens["added_tokens"] = [{"id": len(PIECES), "content": "<pad>"}]
    (folder / "tokenizer.json").write_text(json.dumps(tokens))
    (folder / "README.md").write_text("---\nlicense: cc0-1.0\n---\n")
    return model.eval(), extractor
