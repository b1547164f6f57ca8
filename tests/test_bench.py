"""The rehearsal of bench/gpu.py, which runs the other benchmarks that it needs at toy size.

That starts about fifteen Pythons, whose imports would take most of the time. So this file, run as a
script, imports once, and each of those Pythons is a fork of it.
"""

import gc
import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import shortcuts

ROOT = Path(__file__).resolve().parent.parent
IMPORTED_ONCE = ["torch._dynamo", "torch.distributed.run", "train"]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_the_gpu_report_is_rehearsed_at_toy_size(tmp_path):
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}  # neither can be forked
    words = [sys.executable, __file__]
    ended = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
    report = (tmp_path / "gpu-report.md").read_text("utf-8")
    assert "did not finish: 0." in ended.stdout, report
    assert report.count(": done, in") == 5 and report.count("\n|---|") == 4
    assert "| plainasr |" in report and str(ROOT) not in report
    assert ended.stdout.endswith("[0, 1]\n") and "is there already" in ended.stderr


def _as_python(words, env):
    """In a child that is about to start Python: do what that would, and end."""
    os.closerange(3, 1024)  # among them the pipe on which the parent waits for the start
    os.environ.update(env or {})
    sys.argv, status = [str(word) for word in words if word != "-u"], 1
    if "RANK" in os.environ:  # our modules read that as they load, so they must load again
        ours = {"common", "extras", "harness", *(path.stem for path in ROOT.glob("*.py"))}
        for name in [name for name in sys.modules if name.split(".")[0] in ours]:
            del sys.modules[name]
    try:
        if sys.argv[0] == "-m":
            del sys.argv[0]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
            runpy.run_path(sys.argv[0], run_name="__main__")
        status = 0
    except SystemExit as ending:
        status = int(bool(ending.code))
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush(), sys.stderr.flush()
        os._exit(status)


class _Forking(subprocess.Popen):
    def __init__(self, args, **options):
        if args[0] == sys.executable:
            options["preexec_fn"] = partial(_as_python, args[1:], options.get("env"))
        super().__init__(args, **options)


if __name__ == "__main__":
    subprocess.Popen = _Forking
    sys.path.insert(0, str(ROOT))
    shortcuts.collect_seldom()
    shortcuts.never_sync()
    for name in IMPORTED_ONCE:
        importlib.import_module(name)
    gc.freeze()  # or each fork's collector would touch, and so copy, all of their memory
    forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: forking
    rehearsal = [sys.executable, ROOT / "bench" / "gpu.py", "--rehearse"]
    print([subprocess.call(rehearsal) for _ in range(2)])
