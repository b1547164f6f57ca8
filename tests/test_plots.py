import numpy as np
import pytest
from helpers import metric, read_lines, train
from matplotlib.figure import Figure

import monitor
import plots


@pytest.mark.filterwarnings("error")
def test_any_script_and_dollars_are_drawn_as_text(tmp_path, monkeypatch):
    text, drawn, save = "$\\frac{ $ привет 你好 नमस्ते \U0010fffd", [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *a, **k: drawn.append(self) or save(self, *a, **k)
    )
    log_probs = np.log(np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]]))
    plots.search(
        tmp_path / "a.png", text, log_probs, 0.04, ["", " $_$", "你"], {3: [(text, -1), ("", -2)]}
    )
    title = drawn[0].axes[0].get_title("left")
    assert "$\\frac{ $ привет" in title and "[10FFFD]" in title
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_curves_are_redrawn_and_tensorboard_has_the_same_figures(small, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    drawn = []
    monkeypatch.setattr(monitor, "_PLOT_SECONDS", 0)
    monkeypatch.setattr(
        plots, "curves", lambda metrics, _: drawn.append(read_lines(metrics)[-1]["step"])
    )
    for steps in 3, 6:
        train(*small, "--out", tmp_path, "--max-steps", steps, "--tensorboard")
    assert drawn[0] == 1 and drawn[-1] == 6
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in "loss", "wer", "lr", "audio_per_second":
        assert [event.value for event in board.Scalars(name)] == pytest.approx(
            metric(tmp_path, name)
        )
