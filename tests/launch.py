"""Scripts as real processes that start at once, forked from one that has imported the libraries.

Importing torch takes longer than a toy run. Ranks get the environment that torchrun would set.
As a script, this file is torchrun.
"""

import gc
import multiprocessing
import os
import runpy
import sys

import shortcuts

_LIBRARIES = "torch torch._dynamo torchaudio jiwer sentencepiece soundfile filelock tqdm"
_LIBRARIES += " matplotlib.figure matplotlib.backends.backend_agg torch.distributed.run"


def _become(script, words, cwd, environment, folder):
    gc.freeze()  # or each full collection would walk, and so copy, all of the libraries
    shortcuts.collect_seldom()
    shortcuts.never_sync()
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number, name in (1, "out"), (2, "err"):
        os.dup2(os.open(os.path.join(folder, name), os.O_WRONLY | os.O_APPEND), number)
    multiprocessing.set_start_method("fork", force=True)
    sys.modules["torch"].set_num_threads(1)
    checkout = os.path.dirname(os.path.dirname(__file__))
    sys.path[:] = [os.path.dirname(script), *(each for each in sys.path if each != checkout)]
    sys.argv = [script, *words]
    if os.path.basename(script) == "train.py":
        shortcuts.for_a_script()
    runpy.run_path(script, run_name="__main__")


def forked(script, words, cwd, environment, folder):
    """It writes to the files `out` and `err` in the folder."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES.split())
    process = context.Process(target=_become, args=(script, words, cwd, environment, folder))
    process.start()
    return process


if __name__ == "__main__":
    from torch.distributed.run import main

    main()
