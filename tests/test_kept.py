"""The two promises: what a release offers stays, and what it wrote still opens.

Add to these lists and folders, and never take from them. A fork may offer more than they hold.
"""

import inspect
import json
import shutil

import pytest
import torch
from helpers import EFFECTS, ROOT, metric, read_lines, rows_of, train, write_lines
from kept import tones

import console
import transcribe
from config import Config
from docs import reference
from extras.corpus.convert import SHARD_FORMAT
from harness import checkpoint, decode_command
from harness.migrations import FORMAT

KEPT = ROOT / "tests" / "kept"
VERSIONS = [KEPT / str(version) for version in range(1, max(FORMAT, SHARD_FORMAT) + 1)]
SEARCH = "mode beam lm lm-weight word-bonus blank-penalty lexicon device chunk-ms hotwords language"
FLAGS = {
    "train.py": "config train valid out data-root min-seconds max-seconds shard-window normalize "
    "keep-chars tokens vocab-size preset encoder layers width subsampling head dropout pretrained "
    "init resume-from epochs max-steps patience batch-seconds optimizer lr encoder-lr freeze-steps "
    "warmup-steps decay-epochs augment augment-ramp seed precision device micro-seconds compile "
    "workers log-every valid-every save-every save-minutes tensorboard dry-run tier "
    "text-rules train-layers streaming mel-norm intermediate-weight overwrite language",
    "decode.py": f"{SEARCH} data-root output nbest tune row plot against by tier overwrite",
    "transcribe.py": f"{SEARCH} format align output tier channels min-confidence overwrite",
    "export.py": "chunk-ms format",
    "prepare.py check": "data-root valid output tier normalize keep-chars text-rules",
    "prepare.py shard": "data-root tier",
    "prepare.py an4": "parts archives url",
    "prepare.py mini-librispeech": "parts archives url",
    "prepare.py librispeech": "parts archives url",
    "lm.py train": "order normalize keep-chars text-rules tier",
    "lm.py score": "",
    "augment.py": "augment seed clock plot",
}
KEYS = (
    "speed:factor resample:rate overlay:snr,layers reverb:delay,decay rir: codec:bitrate "
    "volume:dbfs gaps:n,size pitch:pitch tempo:factor warp:nt,nf,wt,wf frequency_mask:n,size "
    "time_mask:n,size dropout:rate add:stddev multiply:stddev "
    "specaugment:bands,band_size,rate,size encoder_mask:bands,band_size,rate,size "
    "chunks:size,left pause:factor,level room:decay,level noise:snr,colour line:low,high"
)


def test_the_flags_and_effects_still_exist():
    parsers = {parser.prog: set(parser._option_string_actions) for parser in reference.parsers()}
    for command, names in FLAGS.items():
        assert {f"--{name}" for name in names.split()} <= parsers[command]
    for kind in "txt", "json", "srt", "vtt", "manifest", "eaf", "textgrid":
        reference.COMMANDS["transcribe"](["run", "a.wav", "--format", kind])
    for name, keys in (entry.split(":") for entry in KEYS.split()):
        assert set(filter(None, keys.split(","))) <= set(EFFECTS[name].parameters)


def test_the_python_functions_still_exist():
    options = dict.fromkeys(SEARCH.replace("-", "_").split())
    inspect.signature(transcribe.load).bind(run="", **options)
    recognise = transcribe.load(VERSIONS[0] / "run")
    text, words, duration = recognise(sound=VERSIONS[0] / "speech.flac", rate=None, text="red red")
    word, start, end, confidence = words[1]
    assert (text, word) == ("red red", "red") and 0 < start < end <= duration and confidence > 0.5
    with pytest.raises(console.UserError):
        recognise("absent.wav")


@pytest.mark.parametrize("kept", VERSIONS, ids=lambda path: path.name)
class TestEachFormat:
    @pytest.mark.parametrize(
        "name, head",
        [("run", "attention"), ("run/last.pt", "attention"), ("pretrained.pt", "transducer")],
    )
    def test_checkpoints_say_what_they_said(self, kept, name, head):
        for mode in "ctc", head:
            assert transcribe.load(kept / name, mode=mode)(kept / "speech.flac").text == "red red"

    def test_shards_are_read(self, kept, capsys):
        decode_command.main([str(kept / "run"), str(kept / "shards")])
        scores = json.loads(capsys.readouterr().out.splitlines()[-1])
        assert (scores["utterances"], scores["wer"]) == (3, 0)

    def test_a_run_folder_goes_on(self, kept, tmp_path):
        out = shutil.copytree(kept / "run", tmp_path / "run")
        before, shards = metric(out, "loss"), kept / "shards"
        moved = ["--train", shards, "--valid", shards, "--out", out]
        train("--config", out / "config.json", *moved, "--max-steps", 302, "--log-every", 1)
        losses = metric(out, "loss")
        assert losses[:-2] == before and losses[-2] == pytest.approx(before[-1], rel=0.1)

    @pytest.fixture
    def stopped(self, kept, tmp_path):
        """A run that held utterances out, stopped at step 2 of 4, and its corpus."""
        return shutil.copytree(kept / "stopped", tmp_path / "run"), tones.corpus(
            tmp_path / "corpus"
        )

    def test_a_stopped_run_goes_on_with_its_losses_rows_and_normalisation(self, kept, stopped):
        out, corpus = stopped
        train("--train", corpus, "--out", out, *tones.FLAGS)
        for name in "loss", "valid_loss":
            assert metric(out, name) == pytest.approx(metric(kept / "stopped", name), rel=1e-3)
        assert held_out(out) == held_out(kept / "stopped")
        normalize = checkpoint.load(out).tokenizer.normalize
        assert not (out / "earlier-best.pt").exists() and checkpoint.load(out).history.is_complete
        assert normalize("$3.50") == ("3 50" if int(kept.name) < 3 else "$3.50")

    @pytest.mark.parametrize("is_there", [True, False], ids=["in place", "moved"])
    def test_its_children_hold_the_same_rows_out(self, kept, stopped, tmp_path, capsys, is_there):
        out, corpus = stopped
        if is_there:  # as if it had been trained here
            contents = torch.load(out / "last.pt")
            contents["config"]["train"] = (str(corpus),)
            torch.save(contents, out / "last.pt")
        shuffled = write_lines(tmp_path / "shuffled.jsonl", rows_of(corpus)[::-1])
        flags = [*tones.FLAGS, "--init", out, "--train", shuffled]
        train(*flags, "--out", tmp_path / "child")
        assert held_out(tmp_path / "child") == held_out(kept / "stopped")
        is_known = is_there or int(kept.name) >= 3
        assert capsys.readouterr().err.count("is not all known") == (not is_known)
        if is_known:  # and what it trained on is not scored
            other = write_lines(tmp_path / "other.jsonl", rows_of(corpus)[:20])
            train(*flags, "--valid", other, "--dry-run", "--out", tmp_path / "b")
            assert "utterances of --valid were trained on" in capsys.readouterr().err


@pytest.fixture
def released(tmp_path):
    """A stopped run of format 2, with its corpus in place and a way to change its settings."""
    out, corpus = (
        shutil.copytree(KEPT / "2" / "stopped", tmp_path / "run"),
        tones.corpus(tmp_path / "c"),
    )
    contents = torch.load(out / "last.pt")

    def changed(**settings):
        contents["config"] |= {"train": (str(corpus),)} | settings
        torch.save(contents, out / "last.pt")
        return out, corpus

    return changed


def test_a_released_run_refuses_a_changed_corpus_and_then_scores_no_trained_row(released):
    out, corpus = released()
    held = held_out(out)
    write_lines(corpus, [row for row in read_lines(corpus) if row["duration"] not in held])
    with pytest.raises(console.UserError, match="has changed"):
        train("--train", corpus, "--out", out, *tones.FLAGS)
    with pytest.raises(console.UserError, match="no utterances are left to validate on"):
        train("--resume-from", out, "--out", out.with_name("branch"))


def test_a_released_run_that_validated_on_trained_rows_still_resumes(released, tmp_path, capsys):
    out, corpus = released(valid=(str(tmp_path / "part.jsonl"),))
    part = write_lines(tmp_path / "part.jsonl", rows_of(corpus)[:4])
    (out / "held_out.jsonl").write_bytes(part.read_bytes())
    train("--train", corpus, "--valid", part, "--out", out, *tones.FLAGS)
    assert metric(out, "loss") == pytest.approx(metric(KEPT / "2" / "stopped", "loss"), rel=1e-3)
    train("--train", corpus, "--valid", part, "--out", out, *tones.FLAGS, "--max-steps", 5)
    assert capsys.readouterr().err.count("always validated on utterances that it trains on") == 2


def held_out(out):
    return sorted(row["duration"] for row in read_lines(out / "valid.jsonl"))


def test_a_run_of_format_1_and_its_children_keep_their_features(tmp_path):
    out, shards = shutil.copytree(KEPT / "1" / "run", tmp_path / "run"), KEPT / "1" / "shards"
    data = ["--train", shards, "--valid", shards]
    with pytest.raises(console.UserError, match="--mel-norm was utterance and is now speech"):
        train("--config", out / "config.json", *data, "--out", out, "--mel-norm", "speech")
    with pytest.raises(console.UserError, match="--augment was"):  # today's default, and not its
        train("--config", out / "config.json", *data, "--out", out, "--augment", *Config.augment)
    train(*data, "--init", out, "--out", tmp_path / "child", "--max-steps", 1, "--lr", 1e-9)
    assert transcribe.load(tmp_path / "child")(KEPT / "1" / "speech.flac").text == "red red"
    assert json.loads((tmp_path / "child" / "config.json").read_bytes())["mel_norm"] == "utterance"
    with pytest.raises(console.UserError, match="Leave --mel-norm out"):
        train(*data, "--out", tmp_path / "live", "--streaming", "--mel-norm", "utterance")


@pytest.mark.parametrize("kept", VERSIONS[1:], ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["streaming.pt", "whisper.pt", "parakeet.pt"])
def test_the_encoders_that_came_with_format_2_say_what_they_said(kept, name):
    assert transcribe.load(kept / name)(kept / "speech.flac").text == "red red"


@pytest.mark.parametrize("kept", VERSIONS[2:], ids=lambda path: path.name)
@pytest.mark.parametrize("family", ["tdt", "whisper"])
@pytest.mark.parametrize("form", ["decoder.pt", "exported"])
def test_the_decoders_that_came_with_format_3_say_what_they_said(kept, family, form):
    for mode in "published", "ctc":
        recognise = transcribe.load(kept / f"{family}-{form}", mode=mode)
        assert recognise(kept / "speech.flac").text == "red red"
