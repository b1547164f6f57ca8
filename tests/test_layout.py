"""The rules that keep the project readable, and easy to fork."""

import ast
import graphlib
import json
from collections import defaultdict

import pytest
from helpers import ROOT, SOURCES, copy_source, metric, patch_source, rows_of, run, write_lines


def imports(path):
    """The project's files that this one imports, wherever in it."""
    for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
        if isinstance(node, ast.ImportFrom):
            names = [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
        else:
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        files = (name.replace(".", "/") + ".py" for name in names)
        yield from (file for file in files if file in SOURCES)


def home(path):
    """A file at the top, a folder of machinery, or a subfolder of extras."""
    return path.rpartition("/")[0] or path


def test_the_top_has_at_most_fifteen_files():
    assert 6 < len([path for path in SOURCES if "/" not in path]) <= 15


@pytest.mark.parametrize("unit", [str, home], ids=["files", "folders"])
def test_imports_run_one_way(unit):
    graph = defaultdict(set)
    for path in SOURCES:
        graph[unit(path)] |= set(map(unit, imports(path))) - {unit(path)}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    assert unit("extras/heads/rescoring.py") in graph["decode.py"]  # lazy imports are seen
    assert not any("train.py" in imported for imported in graph.values())
    assert "augment.py" not in graph["model.py"]


def test_a_fork_without_extras_trains_resumes_and_decodes(small, speech, tmp_path):
    fork, out = copy_source(tmp_path / "fork", "extras"), tmp_path / "run"
    for steps in 2, 4:
        run(fork / "train.py", *small, "--out", out, "--max-steps", steps)
    assert metric(out, "step") == [1, 2, 2, 3, 4, 4]
    for search in [], ["--beam", 4]:
        printed, _ = run(fork / "decode.py", out, speech[1], *search)
        assert json.loads(printed.splitlines()[-1])["utterances"] == 11
    _, err = run(fork / "train.py", *small, "--out", "x", "--augment", "reverb", status=1, cwd=fork)
    assert "No module named 'extras'" in err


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
+        self.language = nn.ModuleDict({"embedding": nn.Embedding(2, MELS)})
         self.head = nn.Linear(encoder.width, vocab_size)
--- model.py
+        mels, lengths, languages = inputs
+        inputs = mels + self.language.embedding(languages)[:, None], lengths
         states, lengths = self.encoder(*inputs)
--- model.py
-    def hear(self, waves: Tensor, lengths: Tensor) -> Heard:
+    def hear(self, waves: Tensor, lengths: Tensor, languages: Tensor | None = None) -> Heard:
--- model.py
-        states, frame_lengths = self.encoder(*self.encoder.features(waves, lengths))
+        mels, lengths = self.encoder.features(waves, lengths)
+        if languages is not None:
+            mels = mels + self.language.embedding(languages.to(mels.device))[:, None]
+        states, frame_lengths = self.encoder(mels, lengths)
--- decode.py
-            heard = trained.model.hear(batch.waves, batch.sample_lengths)
+            heard = trained.model.hear(batch.waves, batch.sample_lengths, batch.languages)
--- train.py
+    inputs = *inputs, batch.languages.to(state.device, non_blocking=True)
     dtype = _DTYPES.get(state.precision)
"""


def test_a_language_id_for_each_utterance_takes_four_files(small, speech, tmp_path):
    fork = copy_source(tmp_path / "fork")
    assert len(patch_source(fork, LANGUAGE_ID)) == 4
    losses = {}
    for name, languages in ("one", ["en", "en"]), ("two", ["en", "fr"]):
        rows = [row | {"language": languages[n % 2]} for n, row in enumerate(rows_of(speech[0]))]
        flags = ["--train", write_lines(tmp_path / f"{name}.jsonl", rows), *small[4:]]
        for steps in 2, 4:  # the second resumes
            more = ["--max-steps", steps, "--micro-seconds", 3]
            run(fork / "train.py", *flags, *more, "--out", tmp_path / name)
        losses[name] = metric(tmp_path / name, "loss")
    assert len(losses["two"]) == 4 and losses["one"] != losses["two"]
    out, _ = run(fork / "decode.py", tmp_path / "two", tmp_path / "two" / "valid.jsonl")
    assert json.loads(out.splitlines()[-1])["cer"] == metric(tmp_path / "two", "cer")[-1]
