"""The manual stays true: its commands run, its exercises apply, and its names and links exist."""

import contextlib
import importlib
import io
import math
import pkgutil
import re
import shlex
import shutil
import sys

import pytest
import soundfile
import torch
from helpers import (
    ROOT,
    copy_source,
    metric,
    patch_source,
    read_lines,
    rows_of,
    run,
    saved_by_transformers,
    saved_with_mels,
    train,
    write_lines,
)
from hypothesis import given
from hypothesis import strategies as st
from stand_ins import saved_w2v_bert, saved_with_decoder

import audio
import cache
import cli
from console import UserError
from docs import draw, reference
from extras import synth
from extras.pretrained import hub
from harness.flags import parse
from text import Normalizer

PAGES = {
    path.name: path.read_text("utf-8")
    for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(text, kind):
    return re.findall(rf"```{kind}\n(.*?)```", text, re.S)


def commands(text):
    """Those of ours in a page: each one's name and arguments."""
    for line in "".join(blocks(text, "sh")).replace("\\\n", "").splitlines():
        line = re.sub(r".*torchrun.*?(\w+\.py|plainasr \w+)", r"python \1", line)
        line = line.replace("python plainasr ", "plainasr ")
        words = shlex.split(re.sub(r" [<>[].*", "", line), comments=True)
        if (
            words[:1] in (["python"], ["plainasr"])
            and words[1].removesuffix(".py") in reference.COMMANDS
        ):
            yield words[1].removesuffix(".py"), words[2:]


def command(name):
    return importlib.import_module(cli.MODULES.get(name, name)).main


def shortened(words):
    """A training command at a size that takes a second."""
    size = [] if "--pretrained" in words else ["--layers", "1", "--width", "16"]
    length = [] if "--epochs" in words else ["--max-steps", "2"]
    return [*words, *size, *length]


def save_stand_ins(folder):
    for name in "wav2vec2-base-960h", "wav2vec2-xls-r-300m":
        saved_by_transformers(folder / "facebook" / name)
    saved_with_mels(folder / "nvidia/parakeet-ctc-0.6b", "parakeet")
    saved_with_decoder(folder / "nvidia/parakeet-tdt-0.6b-v3", "tdt")
    saved_w2v_bert(folder / "facebook/w2v-bert-2.0")
    saved_with_decoder(folder / "openai/whisper-base", "whisper")


@pytest.fixture
def home(speech, once, tmp_path, monkeypatch):
    """A folder with the files that the manual speaks of. Published models are small stand-ins."""
    monkeypatch.chdir(tmp_path)
    rows = rows_of(speech[0])[:12]
    for name in "train", "valid", "test", "labelled", "other":
        others = rows_of(speech[1]) if name in ("valid", "test") else rows
        write_lines(tmp_path / f"{name}.jsonl", others)
    for folder in "my-corpus", "recordings", "noise":
        (tmp_path / folder).mkdir()
        for number, row in enumerate(rows):
            shutil.copy(row["audio_filepath"], tmp_path / folder / f"{number}.wav")
            (tmp_path / folder / f"{number}.txt").write_text(row["text"])
    listed = (f"{row['audio_filepath']},{row['text']},train\n" for row in rows)
    (tmp_path / "metadata.csv").write_text("file_name,text,split\n" + "".join(listed))
    (tmp_path / "cv").mkdir()
    for names, some in (
        ("train.csv train.json cv/train.tsv", rows),
        (
            "dev-clean.csv test-clean.csv dev.json test.json cv/dev.tsv cv/test.tsv",
            rows_of(speech[1])[:3],
        ),
    ):
        for path in map(tmp_path.joinpath, names.split()):
            table = "path\tsentence\n" + "".join(
                "{audio_filepath}\t{text}\n".format(**x) for x in some
            )
            write_lines(path, some) if path.suffix == ".json" else path.write_text(table)
    shutil.copy(rows[0]["audio_filepath"], "talk.wav")
    for name in "talk.txt", "sentences.txt", "names.txt":
        (tmp_path / name).write_text(rows[0]["text"])
    shutil.copytree(once("stand-ins", save_stand_ins), tmp_path, dirs_exist_ok=True)
    make = synth.make_corpus
    monkeypatch.setattr(
        "extras.synth.make_corpus", lambda folder: make(folder, train_rows=12, valid_rows=3)
    )
    return tmp_path


@pytest.mark.parametrize(
    "page", [x for x in PAGES if any(commands(PAGES[x])) and x != "whisper.md"]
)
def test_the_commands_run(page, home, trained, monkeypatch):
    text = PAGES[page].split("## 1. ")[0] + "".join(PAGES[page].split("## Your own voice")[1:])
    monkeypatch.setenv("PLAINASR_CACHE", str(home / "cache"))
    for name, words in commands(text):
        reference.COMMANDS[name](words)
        downloads = name == "prepare" and words[0] not in ("check", "shard")
        if downloads and page == "lab.md":  # in place of AN4
            (home / words[1]).mkdir(parents=True)
            for part in "train.jsonl", "test.jsonl":
                shutil.copy(home / part, home / words[1])
        if downloads or page == "results.md" or "/cluster/train.jsonl" in words:
            continue  # for want of the internet, a corpus or a cluster, only the flags are checked
        if name == "export":  # tracing is slow, and has its own tests
            assert (home / words[0]).exists() or words[0] == "runs/mine"
            continue
        if name != "train" and "runs/mine" in words and not (home / "runs/mine").exists():
            shutil.copytree(trained, home / "runs/mine")
        shutil.rmtree(cache.root(), ignore_errors=True)  # which is always safe
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"go left")))
        with contextlib.redirect_stdout(io.StringIO()) as out:
            train(*shortened(words)) if name == "train" else command(name)(words)
        assert out.getvalue() or name == "augment" or {"--output", "--min-confidence"} & set(words)
    for code in blocks(text, "python"):
        exec(code, {})


def test_a_tuned_whisper_runs_in_faster_whisper_and_transformers(
    real, tmp_path, monkeypatch, capsys
):
    from ctranslate2.converters import transformers as converter

    text = PAGES["whisper.md"].replace("whisper-base", "whisper-tiny")
    try:
        hub.find("openai/whisper-tiny", "config.json")
    except UserError:
        pytest.skip("needs the Hugging Face hub")
    rows = [row for row in rows_of(real("librispeech/dev-clean-2.jsonl")) if row["duration"] < 2.5]
    monkeypatch.chdir(tmp_path)
    for number, row in enumerate(rows[:6]):
        (folder := tmp_path / ("my-corpus" if number else "test")).mkdir(exist_ok=True)
        soundfile.write(folder / f"{number}.wav", audio.read(row["audio_filepath"]), 16000)
        (folder / f"{number}.txt").write_text(row["text"])
    shutil.copy("test/0.wav", "talk.wav"), (tmp_path / "names.txt").write_text("Anne Smith")
    for name, words in commands(text):
        train(*shortened(words)) if name == "train" else command(name)(words)
    monkeypatch.setattr(sys, "argv", re.search("ct2-transformers-converter.*", text)[0].split())
    converter.main()
    for code in blocks(text, "python"):
        capsys.readouterr()
        exec(code, {})
        written = Normalizer()(capsys.readouterr().out).split()
        assert len(set(written) & set(rows[0]["text"].split())) > len(rows[0]["text"].split()) / 2


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.toml")), ids=lambda path: path.stem)
def test_a_recipe_trains_on_what_it_fetches_and_decodes_what_it_trains(recipe, home):
    listed = "".join(re.findall(r"^#   (.*\n)", recipe.read_text("utf-8"), re.M))
    shutil.copytree(recipe.parent, home / "recipes")
    settings = parse(["--config", str(recipe)])
    size = [] if "pretrained" in settings else ["--layers", 1, "--width", 16]
    for name, words in commands(f"```sh\n{listed}```"):
        args = reference.COMMANDS[name](words)
        if name == "prepare":  # in place of the download
            known = {"an4": ["train", "test"], "mini-librispeech": ["train-clean-5", "dev-clean-2"]}
            (home / words[1]).mkdir(parents=True, exist_ok=True)
            for part in known.get(words[0]) or args.parts:
                rows = "train.jsonl" if part.startswith("train") else "valid.jsonl"
                shutil.copy(home / rows, home / words[1] / f"{part}.jsonl")
        elif name == "train":
            assert words == ["--config", f"recipes/{recipe.name}"]
            train(*words, "--max-steps", 2, *size)
        else:
            command(name)(words)
    assert name == "decode" and words[0].startswith(settings["out"])


def test_the_labs_exercises_apply_and_train(home, small):
    """The class's four at once, in a copy of the source."""
    copy_source(home)
    edits = blocks(PAGES["lab.md"], "diff")[:4]
    edited = [patch_source(home, edit) for edit in edits]
    assert len(edits) == 4 and edited[2] == {"config.py", "train.py"}
    for name, words in commands(PAGES["lab.md"].replace(" --doubt 0.5", "")):
        reference.COMMANDS[name](words)
    flags = [*small, "--max-steps", 3, "--encoder", "convolution", "--doubt", 0.5]
    flags += ["--augment", "clip", "specaugment"]
    _, err = run(home / "train.py", *flags, "--out", "edited", cwd=home, ranks=2)
    assert "augment  clip (signal)" in err and "model    convolution" in err
    assert (
        max(metric(home / "edited", "doubt_loss")) < 0 < min(metric(home / "edited", "views_loss"))
    )


def test_each_of_the_labs_questions_has_an_answer_whose_code_holds():
    prose = re.sub(r"```.*?```", "", PAGES["lab.md"], flags=re.S)
    asked = re.findall(r"(?:^|(?<=[.?] ))((?:(?![.?] ).)*\?)", prose, re.M)
    asked.remove("How much does attention matter?")  # which the exercise itself answers
    answered = re.findall(r"^## (.*)", PAGES["answers.md"], re.M)
    assert len(asked) == 12
    for question, heading in zip(asked, answered, strict=True):
        assert question.lower().endswith(heading.lower())
    for code in blocks(PAGES["answers.md"], "python"):
        assert "assert" in code
        exec(code, {})


def test_the_labs_second_view_is_the_same_speech_frame_for_frame(small, tmp_path):
    fork = copy_source(tmp_path / "fork")
    patch_source(fork, blocks(PAGES["lab.md"], "diff")[3])
    flags = [*small, "--max-steps", 3, "--dropout", 0, "--augment", "speed", "pause", "noise"]
    run(fork / "train.py", *flags, "--out", tmp_path / "views")
    assert metric(tmp_path / "views", "views_loss") == [0, 0, 0]


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [("RAdam", "OneCycleLR"), ("AdamW", "CosineAnnealingLR"), ("SGD", "OneCycleLR")],
)
def test_the_labs_optimizer_skips_a_bad_gradient_and_resumes(small, tmp_path, optimizer, scheduler):
    fork, edit = copy_source(tmp_path / "fork"), blocks(PAGES["lab.md"], "diff")[4]
    if scheduler == "CosineAnnealingLR":
        edit = edit.replace("OneCycleLR(optimizers[0], settings.lr,", f"{scheduler}(optimizers[0],")
    patch_source(fork, edit.replace("RAdam", optimizer))
    (fork / "tests").mkdir()
    faulty = shutil.copy(ROOT / "tests/faulty.py", fork / "tests")
    flags = [*small, "--epochs", 2, "--batch-seconds", 40, "--layers", 1, "--save-every", 4]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    _, err = run(faulty, *flags, "--out", whole, FAULT="inf 2 0")
    assert f"for {optimizer}, under {scheduler}" in err and "Warning" not in err
    assert metric(whole, "grad_norm").count(None) == 1 and None not in metric(whole, "loss")
    rates = metric(whole, "lr")
    assert rates[-1] < 0.1 * max(rates) and (rates[0] < max(rates)) == (scheduler == "OneCycleLR")

    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("last.pt"))
    assert "resuming after step" in run(fork / "train.py", *flags, "--out", resumed)[1]
    assert (metric(resumed, "loss"), metric(resumed, "lr")) == (metric(whole, "loss"), rates)
    with pytest.raises(UserError, match="other optimizers"):
        train(*flags, "--out", resumed, "--epochs", 3)


def test_the_labs_column_reaches_the_model_and_breaks_no_command(small, speech, tmp_path):
    fork, out = copy_source(tmp_path / "fork"), tmp_path / "run"
    assert patch_source(fork, blocks(PAGES["lab.md"], "diff")[5]) == {"model.py"}
    rows = [row | {"speaker": "fm"[n % 2] + "1"} for n, row in enumerate(rows_of(speech[0]))]
    flags = ["--train", write_lines(tmp_path / "m.jsonl", rows), *small[4:], "--layers", 1]
    run(fork / "train.py", *flags, "--max-steps", 3, "--micro-seconds", 3, "--out", out)
    unknown, female, male = torch.load(out / "best.pt")["weights"]["voices.weight"]
    assert not unknown.any() and female.any() and male.any() and not female.equal(male)

    def losses(name, rows):
        scored = tmp_path / f"{name}-scored.jsonl"
        run(
            fork / "decode.py",
            out,
            write_lines(tmp_path / f"{name}.jsonl", rows),
            "--output",
            scored,
        )
        return [row["loss"] for row in read_lines(scored)]

    one, other = losses("a", rows[:2]), losses("b", [row | {"speaker": "f"} for row in rows[:2]])
    assert one[0] == other[0] and one[1] != other[1]
    run(fork / "transcribe.py", out, rows[0]["audio_filepath"])
    assert "model.onnx" in run(fork / "export.py", out, tmp_path / "exported")[0]


@given(st.integers(0, 10**6), st.integers(1, 12), st.lists(st.integers(1, 3), max_size=5))
def test_the_tours_forward_pass_is_torchs_ctc_loss(seed, frames, tokens):
    names = {}
    exec(blocks(PAGES["tour.md"], "python")[0], names)
    generator = torch.Generator().manual_seed(seed)
    log_probs = torch.randn(frames, 4, generator=generator).log_softmax(-1)
    lengths = [frames], [len(tokens)]
    targets = torch.tensor([[*tokens, 0]])
    expected = torch.nn.functional.ctc_loss(log_probs[:, None], targets, *lengths, reduction="sum")
    assert names["ctc_loss"](log_probs.exp().tolist(), tokens) == pytest.approx(
        expected.item(), 1e-4
    )


def test_the_tours_worked_example_adds_up():
    tour = PAGES["tour.md"]
    rows = re.findall(r"^\| `([_no])` ((?:\| 0\.\d ){3})\|$", tour, re.M)
    table = {token: [float(x) for x in cells.split("|")[1:]] for token, cells in rows}
    assert list(zip(*table.values(), strict=True)) == draw.WORKED
    paths = re.findall(r"^\| `([_no]) ([_no]) ([_no])` \|.* = (0\.\d+) \|$", tour, re.M)
    for *path, product in paths:
        assert math.prod(table[x][t] for t, x in enumerate(path)) == pytest.approx(float(product))
    total = sum(float(path[-1]) for path in paths)
    assert total == pytest.approx(draw.lattice()[-2:, -1].sum()) and f"**{total:.3f}**" in tour


def test_the_tours_names_exist_and_its_pictures_can_be_drawn(trained, tmp_path):
    names = [
        name
        for name in re.findall(r"`(\w+(?:\.\w+)+)`", PAGES["tour.md"])
        if not name.endswith(".py")
    ]
    assert len(names) > 15 and all(map(pkgutil.resolve_name, names))
    draw.main(trained, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == set(
        re.findall(r"pictures/(\w+\.png)", PAGES["tour.md"])
    )


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        folder = ROOT if (ROOT / page).exists() else ROOT / "docs"
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            assert (path := folder / (target or page)).exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M) if anchor else [""]
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ], (page, anchor)


def test_every_documented_flag_exists():
    """A fork may add flags of its own, and list them with `make docs` if it likes."""
    parsers = {parser.prog: set(parser._option_string_actions) for parser in reference.parsers()}
    for section in PAGES["flags.md"].split("\n## ")[1:]:
        assert set(re.findall(r"^\| `(--[\w-]+)", section, re.M)) <= parsers[section.split("\n")[0]]
    known = set().union(*parsers.values(), {"--version", "--nproc-per-node", "--shm-size"})
    for page in PAGES.keys() - {"results.md", "switching.md", "CHANGELOG.md"}:
        assert set(re.findall(r"`(--[a-z-]+)", PAGES[page])) <= known, page
