"""The size and the opening time of a large ARPA file, beside KenLM reading the same file.

    python bench/lm.py [--words 6000000]

The text is synthetic: 200,000 words by Zipf's law. Each opening is a new process that scores one
sentence, timed from its start to its end.
"""

import argparse
import importlib.util
import os
import re
import tempfile
from pathlib import Path

from common import ROOT, child, table

MAKE_TEXT = """
import sys, numpy as np
chances = 1 / np.arange(10, 200_010)
shape = int(sys.argv[2]) // 20, 20
words = np.random.default_rng(0).choice(200_000, shape, p=chances / chances.sum())
np.savetxt(sys.argv[1], words, "w%x")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=6_000_000)
    with tempfile.TemporaryDirectory() as name:
        text, arpa, cache = (Path(name, each) for each in ("text", "lm.arpa", "cache"))
        os.environ["PLAINASR_CACHE"] = str(cache)
        child("-c", MAKE_TEXT, text, parser.parse_args().words)
        output, seconds, peak = child(ROOT / "lm.py", "train", text, arpa)
        ngrams = sum(int(x.replace(",", "")) for x in re.findall(r"([\d,]+) \d-grams", output))
        print(f"{ngrams:,} n-grams, estimated in {seconds:.0f} s and {peak:,.0f} MiB")
        ours = "from extras.ngrams import fusion; "
        ours += f"print(fusion.load({str(arpa)!r}).score('w1 w2 wabc'))"
        results = {f"plainasr, {time} time": child("-c", ours) for time in ("first", "second")}
        size = sum(each.stat().st_size for each in cache.rglob("*") if each.is_file())
        print(f"the cache takes {size / ngrams:.1f} bytes an n-gram")
        if importlib.util.find_spec("kenlm"):
            theirs = f"import kenlm; print(kenlm.Model({str(arpa)!r}).score('w1 w2 wabc'))"
            results["KenLM, from the ARPA file"] = child("-c", theirs)
    table(
        ["Reader", "Seconds", "Peak MiB", "The sentence's score"],
        (
            [name, f"{s:.2f}", f"{mib:,.0f}", f"{float(x):.4f}"]
            for name, (x, s, mib) in results.items()
        ),
    )


if __name__ == "__main__":
    main()
