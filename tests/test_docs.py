"""The manual stays true: its commands run, its exercises apply, and its names and links exist."""

import contextlib
import importlib
import io
import pkgutil
import re
import shlex
import shutil
import sys

import pytest
from helpers import ROOT, finish, metric, rows_of, saved_by_transformers, start, train, write_lines

import config
import flags
from docs import draw, reference

PAGES = {
    path.name: path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(text, kind):
    return re.findall(rf"```{kind}\n(.*?)```", text, re.S)


def commands(text):
    """Those of ours in a page: each one's name and arguments."""
    for line in "".join(blocks(text, "sh")).replace("\\\n", "").splitlines():
        line = re.sub(r".*torchrun.*?(\w+\.py|cli \w+)", r"python \1", line).replace("cli ", "")
        words = shlex.split(re.sub(r" [<>[].*", "", line), comments=True)
        if (
            words[:1] in (["python"], ["plainasr"])
            and words[1].removesuffix(".py") in flags.COMMANDS
        ):
            yield words[1].removesuffix(".py"), words[2:]


def shortened(words):
    """A training command at a size that takes a second."""
    size = [] if "--pretrained" in words else ["--layers", "1", "--width", "16"]
    length = [] if "--epochs" in words else ["--max-steps", "2"]
    return [*words, *size, *length]


@pytest.fixture
def home(speech, tmp_path, monkeypatch):
    """A folder with the files that the manual speaks of. Published models are small stand-ins."""
    monkeypatch.chdir(tmp_path)
    rows = rows_of(speech[0])[:12]
    for name in "train", "valid", "test":
        write_lines(tmp_path / f"{name}.jsonl", rows)
    for folder in "my-corpus", "recordings", "noise":
        (tmp_path / folder).mkdir()
        for number, row in enumerate(rows):
            shutil.copy(row["audio_filepath"], tmp_path / folder / f"{number}.wav")
            (tmp_path / folder / f"{number}.txt").write_text(row["text"])
    shutil.copy(rows[0]["audio_filepath"], "talk.wav")
    for name in "talk.txt", "sentences.txt":
        (tmp_path / name).write_text(rows[0]["text"])
    for name in "wav2vec2-base-960h", "wav2vec2-xls-r-300m":
        saved_by_transformers(tmp_path / "facebook" / name)
    make = importlib.import_module("synth").make_corpus
    monkeypatch.setattr(
        "synth.make_corpus", lambda folder: make(folder, train_rows=12, valid_rows=3)
    )
    return tmp_path


@pytest.mark.parametrize("page", [name for name in PAGES if any(commands(PAGES[name]))])
def test_the_commands_run(page, home, trained, monkeypatch):
    text = PAGES[page].split("## 1. ")[0] + "".join(PAGES[page].split("## Your own voice")[1:])
    for name, words in commands(text):
        flags.COMMANDS[name](words)
        downloads = name == "prepare" and words[0] not in ("check", "shard")
        if downloads or page in ("results.md", "switching.md") or "/cluster/train.jsonl" in words:
            continue  # for want of the internet, a corpus or a cluster, only the flags are checked
        if name != "train" and "runs/mine" in words and not (home / "runs/mine").exists():
            shutil.copytree(trained, home / "runs/mine")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"go left")))
        with contextlib.redirect_stdout(io.StringIO()) as out:
            train(*shortened(words)) if name == "train" else importlib.import_module(name).main(
                words
            )
        assert out.getvalue() or name == "augment" or "--output" in words
    for code in blocks(text, "python"):
        exec(code, {})


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.toml")), ids=lambda path: path.stem)
def test_a_recipe_trains_on_what_it_fetches_and_decodes_what_it_trains(recipe, home):
    listed = "".join(re.findall(r"^#   (.*\n)", recipe.read_text("utf-8"), re.M))
    rows = (home / "train.jsonl").read_text()
    shutil.copytree(recipe.parent, home / "recipes")
    settings = config.parse(["--config", str(recipe)])
    size = [] if "pretrained" in settings else ["--layers", 1, "--width", 16]
    for name, words in commands(f"```sh\n{listed}```"):
        args = flags.COMMANDS[name](words)
        if name == "prepare":  # in place of the download
            known = {"an4": ["train", "test"], "mini-librispeech": ["train-clean-5", "dev-clean-2"]}
            (home / words[1]).mkdir(parents=True, exist_ok=True)
            for part in known.get(words[0]) or args.parts:
                (home / words[1] / f"{part}.jsonl").write_text(rows)
        elif name == "train":
            assert words == ["--config", f"recipes/{recipe.name}"]
            train(*words, "--max-steps", 2, *size)
        else:
            importlib.import_module(name).main(words)
    assert name == "decode" and words[0].startswith(settings["out"])


def test_the_labs_exercises_apply_and_train(home, small, monkeypatch):
    """All three at once, in a copy of the source."""
    for path in ROOT.glob("*.py"):
        shutil.copy(path, home)
    edits = blocks(PAGES["lab.md"], "diff")
    for edit in edits:
        name, *added, anchor = edit.splitlines(True)
        source = (home / name[4:-1]).read_text("utf-8")
        assert source.count(anchor[1:]) == 1
        edited = source.replace(anchor[1:], "".join(line[1:] for line in [*added, anchor]))
        (home / name[4:-1]).write_text(edited, "utf-8")
    for name, words in commands(PAGES["lab.md"]):
        flags.COMMANDS[name](words)
    edited = [*small, "--max-steps", 3, "--augment", "clip", "--encoder", "convolution"]
    _, err = finish(start(home / "train.py", *edited, "--out", "edited", cwd=home))
    assert len(edits) == 3 and "augment  clip (signal)" in err and "tiny convolution" in err
    assert all(loss is not None for loss in metric(home / "edited", "loss"))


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
        folder = ROOT if page == "README.md" else ROOT / "docs"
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
    known = set().union(*parsers.values(), {"--nproc-per-node", "--shm-size"})
    for page in PAGES.keys() - {"results.md", "switching.md"}:
        assert set(re.findall(r"`(--[a-z-]+)", PAGES[page])) <= known, page
