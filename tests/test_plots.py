import math

import numpy as np
import pytest
from helpers import metric, train
from matplotlib.figure import Figure

from extras import pictures as search
from harness import monitor


@pytest.mark.filterwarnings("error")
def test_any_script_and_dollars_are_drawn_as_text(tmp_path, monkeypatch):
    text, drawn, save = "$\\frac{ $ привет 你好 नमस्ते \U0010fffd", [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *a, **k: drawn.append(self) or save(self, *a, **k)
    )
    log_probs = np.log(np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]]))
    search.draw_peaks(
        tmp_path / "a.png", text, log_probs, 0.04, ["", " $_$", "你"], {3: [(text, -1), ("", -2)]}
    )
    title = drawn[0].axes[0].get_title("left")
    assert "$\\frac{ $ привет" in title
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_curves_are_redrawn_and_tensorboard_has_the_same_figures(small, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    drawn = []
    monkeypatch.setattr(monitor, "REDRAW_SECONDS", -math.inf)
    monkeypatch.setattr(monitor, "draw_curves", lambda lines, *_: drawn.append(lines[-1]["step"]))
    for steps in 3, 6:
        train(*small, "--out", tmp_path, "--max-steps", steps, "--tensorboard")
    assert drawn[0] == 1 and drawn[-1] == 6
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in "loss", "wer", "lr", "audio_per_second":
        assert [event.value for event in board.Scalars(name)] == pytest.approx(
            metric(tmp_path, name)
        )


def test_curves_mark_the_best_in_percent(curves, tmp_path, monkeypatch):
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *a, **k: drawn.append(self) or save(self, *a, **k)
    )
    lines = [{"step": n, "loss": 5 + (-1) ** n, "lr": 1, "audio_per_second": 9} for n in range(400)]
    for step, wer, loss in (100, 0.5, 3), (200, 0.125, 2), (300, 0.125, 1), (400, 0.25, None):
        lines.append({"step": step, "wer": wer, "cer": 0.1, "valid_loss": loss})
    curves(lines, tmp_path / "curves.png")
    loss, error = drawn[0].axes[:2]
    assert loss.lines[0].get_ydata() == pytest.approx(5, abs=0.1)
    assert error.lines[1].get_xydata().tolist() == [[300, 12.5]] and "%" in error.get_title()
