"""The rules that keep the project readable, and easy to fork."""

import ast
import graphlib
import json
import shutil
from collections import defaultdict

import pytest
from helpers import (
    ROOT,
    SIX,
    SOURCES,
    THIRTEEN,
    copy_source,
    metric,
    patch_source,
    rows_of,
    run,
    train,
    write_lines,
)

COMMANDS = ["transcribe.py", "prepare.py", "lm.py", "export.py", "compare.py", "cli.py"]
# Where the reference reaches into extras/. A new door is a decision: see CONTRIBUTING.md.
DOORS = {
    ("manifest.py", "corpus/convert"): "a corpus that is not JSON lines",
    ("audio.py", "media/ffmpeg"): "audio that soundfile cannot be trusted with",
    ("checkpoint.py", "models/variants"): "a model other than ours with CTC",
    ("checkpoint.py", "pretrained/published"): "a published model, by its name",
    ("checkpoint.py", "older/formats"): "a checkpoint of an earlier format",
    ("checkpoint.py", "starts/other_run"): "--init and --resume-from",
    ("checkpoint.py", "pretrained/frozen"): "the frozen weights of a pretrained model",
    ("checkpoint.py", "exporting/portable"): "a folder of safetensors",
    ("train.py", "corpus/embedded"): "rows from Python",
    ("decode.py", "decoders/search"): "the validation of a published decoder",
    ("data.py", "starts/ancestors"): "the hold-out of a model that has trained before",
    ("train.py", "starts/fine_tuning"): "--init and --pretrained",
    ("train.py", "corpus_tools/windows"): "--shard-window",
    ("train.py", "demo/demo"): "no --train",
    ("augment.py", "augmentation/effects"): "an effect that is not a default",
    ("augment.py", "augmentation/preview"): "augment.py as a command",
    ("decode.py", "search/options"): "a search with more than a beam",
    ("decode.py", "reports/additions"): "a report with more than a score",
    ("decode.py", "recordings/transcripts"): "a whole recording, from Python",
}


def imports(path):
    """The project's files that this one imports, and whether each is at its top."""
    tree = ast.parse((ROOT / path).read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names = [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
        else:
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        files = (name.replace(".", "/") + ".py" for name in names)
        yield from ((file, node in tree.body) for file in files if file in SOURCES)


def test_the_top_has_the_thirteen_and_the_commands():
    assert {path for path in SOURCES if "/" not in path} == {*THIRTEEN, *COMMANDS}
    assert not list(imports("model.py"))


def test_the_reference_leaves_itself_only_by_its_doors():
    leaving = {(a, b, is_top) for a in THIRTEEN for b, is_top in imports(a) if b not in THIRTEEN}
    assert leaving == {(path, f"extras/{door}.py", False) for path, door in DOORS}


def test_but_for_the_doors_imports_run_one_way():
    graph = defaultdict(set)
    for path in SOURCES:
        graph[path] = {
            file for file, _ in imports(path) if path not in THIRTEEN or file in THIRTEEN
        }
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    assert "data.py" in graph["train.py"] and "decode.py" in graph["extras/search/options.py"]
    assert not any("train.py" in graph[path] for path in SOURCES if path != "cli.py")


@pytest.fixture
def alone(tmp_path):
    (tmp_path / "alone").mkdir()
    for name in THIRTEEN:
        shutil.copy(ROOT / name, tmp_path / "alone")
    return tmp_path / "alone"


def test_the_thirteen_alone_train_on_two_ranks_resume_and_decode(alone, small, speech, tmp_path):
    flags = [*small[:2], *small[4:], "--warmup-steps", 1, "--decay-epochs", 9, "--augment-ramp", 1]
    for steps in 2, 4:
        more = ["--out", "a", "--max-steps", steps]
        _, err = run(alone / "train.py", *flags, *more, ranks=2, cwd=alone, AS_IT_IS="1")
    assert "resuming after step 2" in err
    train(*flags, "--out", tmp_path / "whole", "--max-steps", 4)
    assert metric(alone / "a", "loss") == pytest.approx(metric(tmp_path / "whole", "loss"), 1e-4)
    for search in [], ["--beam", 4]:
        printed, _ = run(alone / "decode.py", "a", speech[1], *search, cwd=alone)
        assert json.loads(printed.splitlines()[-1])["utterances"] == 11


@pytest.mark.parametrize(
    "more, folder",
    [
        (["--augment", "reverb"], "augmentation"),
        (["--head", "attention"], "models"),
        (None, "demo"),
    ],
)
def test_a_flag_that_needs_a_missing_extra_says_so_in_one_line(alone, small, more, folder):
    flags = [*small, "--out", "x", *more] if more else []
    _, err = run(alone / "train.py", *flags, status=2, cwd=alone, AS_IT_IS="1")
    assert err.startswith(f"error: this needs extras/{folder}/") and err.count("\n") == 1


def test_the_model_alone_imports_and_runs(tmp_path):
    out, _ = run(shutil.copy(ROOT / "model.py", tmp_path), cwd=tmp_path)
    assert out == "torch.Size([1, 51, 30])\n"


LANGUAGE_ID = """\
--- data.py
+    language: int = 0
     weight: float = 1.0  # of its loss
--- data.py
+    languages: Tensor  # (B,)
     problems: dict[int, str]  # by row
--- data.py
+        languages=torch.tensor([each.language for each in utterances]),
         rows=rows,
--- data.py
+                language = ["en", "fr"].index(row.columns["language"])
+                utterance = utterance._replace(language=language)
             utterances.append(utterance._replace(problem=problem))
--- model.py
+        self.language = nn.Embedding(2, MELS)
         self.head = Linear(encoder.width, vocab_size)
--- model.py
-        augment: Augment = unaugmented, written: Any = (),
+        augment: Augment, written: Any, languages: Tensor,
     ) -> tuple[Heard, dict[str, Tensor]]:  # fmt: skip
--- model.py
-        states, lengths = self._encoded(waves, sample_lengths, augment)
+        states, lengths = self._encoded(waves, sample_lengths, augment, languages)
--- model.py
-    def hear(self, waves: Tensor, lengths: Tensor) -> Heard:
+    def hear(self, waves: Tensor, lengths: Tensor, languages: Tensor) -> Heard:
--- model.py
-        states, frame_lengths = self._encoded(waves, lengths, unaugmented)
+        states, frame_lengths = self._encoded(waves, lengths, unaugmented, languages)
--- model.py
-    def _encoded(self, waves: Tensor, lengths: Tensor, augment: Augment) -> tuple[Tensor, Tensor]:
+    def _encoded(self, waves, lengths, augment, languages):
--- model.py
+        features = features[0] + self.language(languages)[:, None], features[1]
         return self.encoder(*features)
--- data.py
-        heard = model.hear(padded, batch.sample_lengths)
+        heard = model.hear(padded, batch.sample_lengths, batch.languages)
--- decode.py
-    heard = model.hear(batch.waves, batch.sample_lengths)
+    heard = model.hear(batch.waves, batch.sample_lengths, batch.languages)
--- train.py
-        batch.waves, batch.sample_lengths, *targets, batch.augmented, batch.written
+        batch.waves, batch.sample_lengths, *targets, batch.augmented, batch.written,
+        batch.languages,
"""


def test_a_language_id_for_each_utterance_takes_four_of_the_six(small, speech, tmp_path):
    fork = copy_source(tmp_path / "fork")
    edited = patch_source(fork, LANGUAGE_ID)
    assert len(edited) == 4 and edited < set(SIX)
    losses = {}
    for name, languages in ("one", ["en", "en"]), ("two", ["en", "fr"]):
        rows = [row | {"language": languages[n % 2]} for n, row in enumerate(rows_of(speech[0]))]
        flags = ["--train", write_lines(tmp_path / f"{name}.jsonl", rows), *small[4:]]
        flags += ["--max-steps", 2, "--micro-seconds", 3, "--augment", "speed"]
        run(fork / "train.py", *flags, "--out", tmp_path / name)
        losses[name] = metric(tmp_path / name, "loss")
    assert len(losses["two"]) == 2 and losses["one"] != losses["two"]
    out, _ = run(fork / "decode.py", tmp_path / "two", tmp_path / "two" / "valid.jsonl")
    assert json.loads(out.splitlines()[-1])["cer"] == metric(tmp_path / "two", "cer")[-1]
