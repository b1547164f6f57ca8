import subprocess
import sys

from helpers import ROOT


def test_the_gpu_report_is_rehearsed_at_toy_size(tmp_path):
    words = [sys.executable, ROOT / "bench" / "gpu.py", "--rehearse"]
    ended = subprocess.run(words, cwd=tmp_path, capture_output=True)
    report = (tmp_path / "gpu-report.md").read_text("utf-8")
    assert ended.returncode == 0, report
    assert report.count(": done, in") == 5 and report.count("\n|---|") == 4
    assert "| plainasr |" in report and str(ROOT) not in report

    again = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert "is there already" in again.stderr
    assert (tmp_path / "gpu-report.md").read_text("utf-8") == report
