"""Every GPU check and benchmark, in at most an hour, as one report to send us.

    python bench/gpu.py [--output gpu-report.md] [--rehearse]

It needs no corpus, and the tests need requirements-dev.txt. Each part has a limit of time. One that
fails or overruns is named in the report, with the end of its output, and the rest still run.
--rehearse runs the same parts at toy size, and needs no GPU.
"""

import argparse
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
from common import ROOT, machine

from extras import synth


def parts(folder: Path, rehearse: bool) -> list[tuple[str, int, list[str]]]:
    """A title, the seconds allowed, and Python's arguments."""
    corpus, valid = map(str, synth.make_corpus(folder, 16 if rehearse else 800, 2))
    steps = ["bench/step.py", "--steps", "3", "--batch-seconds", "80", "320", "--preset"]
    medium, large, size = [*steps, "medium"], [*steps, "large"], []
    run = ["--train", *[corpus] * 20, "--preset", "medium", "--batch-seconds", "320"]
    ranks = ["--rounds", "1"]
    if rehearse:
        toy = ["--preset", "tiny", "--steps", "1", "--batch-seconds", "12", "--no-compile"]
        medium = large = ["bench/step.py", *toy, "--only", "plainasr"]
        size = ["--layers", "1", "--width", "16"]
        run = [
            "--train", corpus, "--batch-seconds", "3", *size, "--rounds", "1",
            "--updates", "3",
        ]  # fmt: skip
        ranks += [*size, "--max-steps", "3", "--batch-seconds", "6", "--rows", "2"]
    whole = ["bench/whole_run.py", *run, "--valid", valid]
    found = [
        ("Tests", 900, ["-m", "pytest", "-v", "--no-header", "--tb=short", "tests/test_gpu.py"]),
        ("Operations and waits", 120, ["bench/operations.py", *size]),
        ("A whole run", 180, whole),
        ("A step of medium", 900, medium),
    ]
    if not rehearse:
        found.append(("A step of large", 900, large))
    if rehearse or torch.cuda.device_count() > 1:
        found.append(("Several ranks", 300, ["bench/scaling.py", *ranks]))
    return found


def end(process: subprocess.Popen) -> None:
    """Its children hold the card too. torchrun ends its own ranks, if it is given the time."""
    if os.name == "posix":
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
            time.sleep(35)
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def outcome(seconds: int, arguments: list[str]) -> tuple[str, str, str]:
    """How it ended, what it printed, and its messages."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        words = [sys.executable, "-u", *arguments]
        process = subprocess.Popen(words, cwd=ROOT, stdout=out, stderr=err, start_new_session=True)
        try:
            ended = "failed" if process.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            ended = "out of time"
        finally:
            if process.poll() is None:
                end(process)
        out.seek(0), err.seek(0)
        return ended, out.read().decode(errors="replace"), err.read().decode(errors="replace")


def section(title: str, seconds: int, arguments: list[str]) -> tuple[bool, str]:
    began = time.perf_counter()
    ended, printed, messages = outcome(seconds, arguments)
    command = shlex.join(arguments)
    text = (
        f"\n## {title}\n\n`python {command}`: {ended}, in {time.perf_counter() - began:.0f} s\n\n"
    )
    if ended == "done":
        return True, text + printed
    tail = printed.splitlines()[-60:] + messages.splitlines()[-80:]  # torchrun adds about 40
    return False, text + "".join(f"    {line}\n" for line in tail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit("error: torch sees no GPU. To try this script on a CPU, add --rehearse.")
    if args.output.exists():
        sys.exit(f"error: {args.output} is there already. Move it, or give another --output.")
    failures = 0
    with tempfile.TemporaryDirectory() as folder, args.output.open("w", encoding="utf-8") as report:
        report.write(f"# plainasr on a {'CPU, as a rehearsal' if args.rehearse else 'GPU'}\n\n")
        system = f"{platform.system()}, Python {platform.python_version()}"
        report.write(f"{machine()}; {torch.cuda.device_count()} GPUs; {system}\n")
        for title, seconds, arguments in parts(Path(folder), args.rehearse):
            print(f"{title}...", file=sys.stderr)
            is_done, text = section(title, seconds, arguments)
            failures += not is_done
            for path, name in (folder, "CORPUS"), (ROOT, "."), (Path.home(), "~"):
                text = text.replace(f"{path}{os.sep}", f"{name}{os.sep}")  # it is to be sent
            report.write(text)
            report.flush()
    print(f"{args.output} is written. Parts that did not finish: {failures}.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
