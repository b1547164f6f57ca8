import json

import numpy as np
import pytest
import soundfile
import torch
from helpers import read_lines, rows_of, run, write_lines

import decode
from console import UserError
from decode import Scores, count_errors, greedy
from text import Normalizer


def decoded(capsys, *flags):
    capsys.readouterr()
    decode.main([str(flag) for flag in flags])
    out, err = capsys.readouterr()
    return json.loads(out.splitlines()[-1]), err


def test_a_blank_keeps_double_letters_and_padding_says_nothing():
    paths = torch.tensor([[2, 0, 2, 1], [2, 2, 1, 1]])
    assert greedy(torch.nn.functional.one_hot(paths).float(), torch.tensor([3, 2])) == [[2, 2], [2]]


def test_an_empty_reference_counts_insertions():
    assert Scores(count_errors(["", "a b"], ["x", "a b"])).wer == 0.5
    assert Scores(count_errors([""], ["x y"])).counts["insertions"] == 2
    assert Scores(count_errors([""], [""])).wer == 0


def test_counts_are_summed_not_rates_averaged():
    total = Scores(count_errors(["a"], ["b"]))
    total.add(Scores(count_errors(["a b c d", "e f g"], ["a b d", "e f g h"])))
    assert [total.counts[kind] for kind in ("substitutions", "deletions", "insertions")] == [
        1,
        1,
        1,
    ]
    assert (total.wer, total.cer) == (3 / 8, 5 / 13)


def test_normalised_references_score_no_errors():
    references = [Normalizer()(text) for text in ("Hi, Bob.", "a\u00a0b")]
    assert Scores(count_errors(references, ["hi bob", "a b"])).wer == 0


def test_it_needs_only_a_checkpoint_and_agrees_with_validation(trained, speech, tmp_path, capsys):
    (tmp_path / "alone.pt").write_bytes((trained / "last.pt").read_bytes())
    result, _ = decoded(
        capsys, tmp_path / "alone.pt", speech[1], "--output", tmp_path / "said.jsonl"
    )
    last = read_lines(trained / "metrics.jsonl")[-1]
    assert (result["wer"], result["cer"], result["utterances"]) == (last["wer"], last["cer"], 11)
    assert 0 < result["cer"] < 0.7
    said = read_lines(tmp_path / "said.jsonl")
    assert [row["text"] for row in said] == [row["text"] for row in read_lines(speech[1])]
    assert (
        Scores(count_errors([r["text"] for r in said], [r["pred_text"] for r in said])).wer
        == result["wer"]
    )


def test_every_row_is_scored_however_short_or_broken(trained, speech, tmp_path, capsys):
    rows = rows_of(speech[1])[:2]
    rows[1]["duration"] = 0.5  # wrong, so it is named, but all of it is heard
    for samples in 0, 1, 399, 800:
        soundfile.write(tmp_path / f"{samples}.wav", np.zeros(samples), 16000)
        rows.append({"audio_filepath": f"{samples}.wav", "text": "go"})
    rows.append({"audio_filepath": "gone.wav", "duration": 1, "text": "one two ñ"})
    result, err = decoded(
        capsys, trained, write_lines(tmp_path / "m.jsonl", rows), "--output", tmp_path / "o"
    )
    said = read_lines(tmp_path / "o")
    assert result["utterances"] == len(said) == 7
    assert result["words"] == sum(len(row["text"].split()) for row in rows)
    assert (
        said[-1]["pred_text"] == "" and len(said[1]["pred_text"]) > 5 and result["deletions"] >= 3
    )
    assert "m.jsonl:7" in err and "gone.wav is missing" in err and "m.jsonl:2" in err
    assert "cannot write ñ" in err


def test_cer_leads_for_chinese(trained, speech, tmp_path, capsys):
    path = write_lines(tmp_path / "m.jsonl", [rows_of(speech[1])[0] | {"text": "你好，世界"}])
    decode.main([str(trained), str(path)])
    assert capsys.readouterr().out.startswith("CER")


def test_the_output_cannot_erase_the_manifest(trained, speech):
    with pytest.raises(UserError, match="overwrite an input"):
        decode.main([str(trained), str(speech[1]), "--output", str(speech[1])])


def test_a_mistake_is_one_paragraph_and_status_2(speech, tmp_path):
    out, err = run("decode.py", tmp_path / "nowhere", speech[1], status=2)
    assert out == "" and err.startswith("error: there is no checkpoint") and err.count("\n") == 1
