"""The README's commands at toy size, in an environment that has only requirements.txt.

The test tools hold some libraries at versions that no user gets, so pytest cannot show that a fresh
install works. `make fresh` runs this instead. It downloads whisper-tiny.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import av  # noqa: E402
import pyarrow.parquet  # noqa: E402
import pympi  # noqa: E402
import soundfile  # noqa: E402

from extras import synth  # noqa: E402

TOY_SIZE = ["--layers", "1", "--width", "16", "--max-steps", "2"]
SMALLER = {"nvidia/parakeet-tdt-0.6b-v3": "openai/whisper-tiny"}
# What needs a library that the README's own commands never import.
MORE = """
python prepare.py check kinds/ rows.parquet
python transcribe.py runs/mine talk.m4a --align talk.txt --format srt
python -c "import pooch; pooch.HTTPDownloader(progressbar=True)"
"""


def readme_commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    lines = re.findall(r"(?m)^\w+ (?:train|decode|prepare|transcribe)\.py.*", "".join(blocks))
    text = "\n".join(lines)
    for large, small in SMALLER.items():
        assert large in text, f"the README no longer has {large}"
        text = text.replace(large, small)
    return text.splitlines()


def write_m4a(wav, path):
    samples, rate = soundfile.read(wav, dtype="float32")
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.rate = rate
    with av.open(str(path), "w") as output:
        stream = output.add_stream("aac", rate, layout="mono")
        output.mux(stream.encode(frame) + stream.encode())


def write_kinds(folder, wavs):
    """Five utterances, each in a kind of file of its own."""
    folder.mkdir()
    for name, wav in zip(["srt", "vtt", "eaf", "grid"], wavs, strict=False):
        shutil.copy(wav, folder / f"{name}.wav")
    (folder / "srt.srt").write_text("1\n00:00:00,000 --> 00:00:00,500\ngo\n")
    (folder / "vtt.vtt").write_text("WEBVTT\n\n00:00.000 --> 00:00.500\ngo\n")
    elan = pympi.Eaf()
    elan.add_annotation("default", 0, 500, "go")
    elan.to_file(folder / "eaf.eaf")
    praat = pympi.TextGrid(xmax=0.5)
    praat.add_tier("speech").add_interval(0, 0.5, "go")
    praat.to_file(folder / "grid.TextGrid")
    write_m4a(wavs[4], folder / "aac.m4a")
    (folder / "aac.txt").write_text("go")


def write_inputs(home):
    synth.make_corpus(home / "runs/demo/synthetic-speech", train_rows=24, valid_rows=3)
    wavs = sorted(home.glob("runs/demo/synthetic-speech/train/*.wav"))
    (home / "my-corpus").mkdir()
    for wav in wavs:
        Path(shutil.copy(wav, home / "my-corpus")).with_suffix(".txt").write_text("go left")
    shutil.copy(wavs[0], home / "talk.wav")
    write_m4a(wavs[0], home / "talk.m4a")
    (home / "talk.txt").write_text("go left 2")
    write_kinds(home / "kinds", wavs)
    table = pyarrow.table({"audio": [{"bytes": wavs[5].read_bytes()}], "text": ["go"]})
    pyarrow.parquet.write_table(table, home / "rows.parquet")


def run(line, home):
    print(f"$ {line}", flush=True)
    program, first, *words = shlex.split(line, comments=True)
    words += TOY_SIZE if first == "train.py" else []
    done = subprocess.run(
        [
            Path(sys.executable).with_name(program),
            ROOT / first if ".py" in first else first,
            *words,
        ],
        cwd=home,
        env=os.environ | {"PLAINASR_CACHE": str(home / "cache")},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nThat ended with status {done.returncode}.")
    return done.stdout


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(home := Path(folder))
        for line in readme_commands():
            run(line, home)
        checked, subtitles, _ = (run(line, home) for line in MORE.strip().splitlines())
    assert re.search(r"(?m)^6 usable .*; 0 unusable$", checked), checked
    assert "-->" in subtitles and "left" in subtitles, subtitles
    print("The README's commands run in this environment.")


if __name__ == "__main__":
    main()
