import gzip
import io
import math
import pickle
import random
import re
from collections import Counter

import pytest
from helpers import SMALL, read_lines, rows_of, train, write_lines
from hypothesis import given
from hypothesis import strategies as st

import console
import lm
from console import UserError
from extras.heads.rescoring import text_score
from extras.ngrams import arpa, fields
from extras.ngrams.fusion import Fusion, Weights, load

ARPA = """\\data\\
ngram 1=6
ngram 2=3
ngram 3=1

\\1-grams:
-99\t<s>\t-0.5
-1.0\t</s>
-2.0\t<unk>\t0
-0.7\tcafé\t-0.25
-0.9\t1.5\t-0.125
-1.2\tnoir\t0

\\2-grams:
-0.3\t<s> café\t-0.0625
-0.4\tcafé 1.5\t0
-0.2\t1.5 </s>\t0

\\3-grams:
-0.1\t<s> café 1.5

\\end\\
"""
BY_HAND = {
    "café 1.5": -0.3 - 0.1 - 0.2,
    "café noir": -0.3 + (-0.0625 - 0.25 - 1.2) - 1.0,
    "thé": (-0.5 - 2.0) - 1.0,
    "": -0.5 - 1.0,
}
VARIANTS = {
    "plain": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "spaces": lambda text: text.replace("\t", "   ").replace("\n", " \n").encode(),
    "padded counts": lambda text: re.sub(r"ngram (\d)=", r"ngram  \1=     ", text).encode(),
    "no back-offs of 0": lambda text: text.replace("\t0\n", "\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "prose": lambda text: ("it begins at \\data\\\nngram 1=nr\n\\1-grams:\n" + text).encode(),
    "no end": lambda text: text.replace("\\end\\\n", "").encode(),
    "upper-case markers": lambda text: re.sub("<.*?>", lambda m: m[0].upper(), text).encode(),
}  # fmt: skip
sentences = st.lists(
    st.lists(st.sampled_from("abcdefg"), min_size=1, max_size=7).map(" ".join),
    min_size=1,
    max_size=60,
)


def loaded(folder, data, name="lm"):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return load(folder / name)


def estimated(folder, lines, order):
    (folder / "text").write_text("\n".join(lines), "utf-8")
    lm.main(["train", str(folder / "text"), str(folder / "ours.arpa"), "--order", str(order)])
    return folder / "ours.arpa"


@pytest.mark.parametrize("variant", VARIANTS)
def test_scores_are_those_worked_by_hand(tmp_path, variant, capsys):
    model = loaded(tmp_path, VARIANTS[variant](ARPA), "lm.gz" if variant == "gzip" else "lm")
    assert {text: model.score(text) for text in BY_HAND} == pytest.approx(BY_HAND, abs=1e-6)
    assert capsys.readouterr().err == ""


def test_the_defaults_for_no_unk_and_no_end(tmp_path, capsys):
    model = loaded(tmp_path, re.sub(r".*(<unk>|</s>).*\n", "", ARPA))
    assert (model.score("thé"), model.score("café")) == pytest.approx((-100.5, -0.3))
    assert "not what its header says" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an ARPA"),
        ("one two three", "not an ARPA.*lm.py train"),
        (ARPA[:130], "ends before|:1.:"),
        (ARPA[: ARPA.index("\\3-g")], "ends before"),
        (ARPA.replace("-0.4\t", "nan\t"), "lm:16: this is not"),
        (ARPA.replace("café 1.5\t0", "café"), "lm:16: this is not"),
        (ARPA.replace("1=6", "1=600000000"), "past the limits"),
        (ARPA.encode("latin-1"), "UTF-8"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, data)


def test_a_binary_is_refused_with_the_way_on(tmp_path):
    with pytest.raises(UserError, match="binary.*Bring the ARPA"):
        loaded(tmp_path, b"mmap lm http://kheafield.com/code format version 5\n\0\xff", "lm.binary")


@given(st.integers(0, len(ARPA)), st.integers(0, 9), st.text("\\-09.=e\t\n <>agrms:", max_size=6))
def test_any_damage_gives_a_model_or_a_message(tmp_path_factory, place, cut, junk):
    try:
        model = loaded(tmp_path_factory.mktemp("lm"), ARPA[:place] + junk + ARPA[place + cut :])
    except UserError as error:
        assert "lm" in str(error)
    else:
        assert math.isfinite(text_score(Fusion(model, Weights(1, 0)), "café noir x"))


def test_the_cache_is_reused_until_the_file_changes(tmp_path, monkeypatch):
    first = loaded(tmp_path, ARPA)
    with monkeypatch.context() as patch:
        patch.setattr(console, "lines", None)
        assert load(tmp_path / "lm").score("") == first.score("")
    assert len(pickle.dumps(Fusion(first, Weights(1, 0)))) < 500
    assert loaded(tmp_path, ARPA.replace("-1.0\t", "-3.0\t")).score("") == -3.5


def test_a_stray_lower_case_word_does_not_hide_the_usual_one(tmp_path):
    (tmp_path / "text").write_text("I like Paris\n" * 50 + "part i is paris\n")
    lm.main(["train", str(tmp_path / "text"), str(tmp_path / "lm.arpa"), "--normalize", "off"])
    model = load(tmp_path / "lm.arpa")
    for cased, written in (False, "I like Paris"), (True, "i like paris"):
        fused = text_score(Fusion(model, Weights(1 / math.log(10), 0), cased), "i like paris")
        assert fused == pytest.approx(model.score(written))


def test_a_models_words_are_matched_in_any_case_and_punctuation(tmp_path):
    fusion = Fusion(
        loaded(tmp_path, ARPA.replace("café", "CAFE\u0301")), Weights(1 / math.log(10), 0)
    )
    for text in "café noir", "Café, — noir!", "café-noir":
        assert text_score(fusion, text) == pytest.approx(BY_HAND["café noir"], abs=1e-6)


def test_score_prints_a_line_for_each(tmp_path, monkeypatch, capsys):
    loaded(tmp_path, ARPA)
    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO("\r\n".join([*BY_HAND, ""]).encode("utf-8-sig")))
    )
    lm.main(["score", str(tmp_path / "lm")])
    assert list(map(float, capsys.readouterr().out.split())) == pytest.approx([*BY_HAND.values()])


@given(sentences, st.integers(1, 5), st.lists(st.sampled_from("abcz"), max_size=4))
def test_after_any_context_the_probabilities_sum_to_1(tmp_path_factory, lines, order, history):
    model = load(estimated(tmp_path_factory.mktemp("lm"), lines, order))
    context = model.start
    for word in history:
        _, context = model.log10(context, arpa.word_hash(word))
    words = {*" ".join(lines).split(), "</s>", "<unk>"}
    assert sum(10 ** model.log10(context, arpa.word_hash(w))[0] for w in words) == pytest.approx(
        1, abs=1e-4
    )


def test_it_is_the_textbooks_formula(tmp_path):
    rng = random.Random(1)
    lines = [
        [f"w{int(rng.paretovariate(0.5))}" for _ in range(rng.randint(1, 9))] for _ in range(400)
    ]
    padded = [("<s>", *line, "</s>") for line in lines]
    counts = {3: Counter(line[i : i + 3] for line in padded for i in range(len(line) - 2))}
    counts[2] = Counter(each[1:] for each in counts[3]) + Counter(line[:2] for line in padded)
    counts[1] = Counter(each[1:] for each in counts[2])

    def probability(ngram):
        if not ngram:
            return 1 / (len(counts[1]) + 1)
        seen = Counter(counts[len(ngram)].values())
        y = seen[1] / (seen[1] + 2 * seen[2])
        discount = [0] + [k - (k + 1) * y * seen[k + 1] / seen[k] for k in (1, 2, 3)]
        assert min(discount[1:]) > 0
        after = [count for other, count in counts[len(ngram)].items() if other[:-1] == ngram[:-1]]
        own, freed = counts[len(ngram)][ngram], sum(discount[min(count, 3)] for count in after)
        lower = probability(ngram[1:])
        return (own - discount[min(own, 3)] + freed * lower) / sum(after) if after else lower

    model = load(estimated(tmp_path, map(" ".join, lines), 3))
    for line in [*padded[:3], ("<s>", "w9", "w8", "w7", "w1", "</s>")]:
        expected = sum(
            math.log10(probability(line[max(i - 2, 0) : i + 1])) for i in range(1, len(line))
        )
        assert model.score(" ".join(line[1:-1])) == pytest.approx(expected, abs=1e-4)


@given(st.lists(st.text(" \t\r\xa0ab<é1", max_size=150), min_size=1, max_size=6))
def test_fields_are_those_of_split(lines):
    block = fields.split(("\n".join(lines) + "\n").encode())
    for line, first, count in zip(lines, block.firsts, block.counts, strict=True):
        words = line.encode().split()
        assert [block.text(first + n) for n in range(count)] == words
        assert block.hashes[first : first + count].tolist() == list(map(fields.hash_of, words))


def assert_scores_as_kenlm(path):
    reference, model = pytest.importorskip("kenlm").Model(str(path)), load(path)
    rng, lines = random.Random(0), [line.split() for _, line in console.lines(path)]
    order, ngrams = 0, []
    for words in filter(None, lines):
        if words[0].endswith("-grams:"):
            order += 1
        elif order and len(words) > order:
            ngrams.append(" ".join(words[1 : 1 + order]))
    for _ in range(500):
        text = " ".join(rng.choices([*ngrams, "zzz"], k=rng.randint(0, 4)))
        text = re.sub("</?s>", "", text)
        assert model.score(text) == pytest.approx(reference.score(text), abs=1e-3)


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("count", [1, 500])
def test_kenlm_reads_ours_and_agrees(tmp_path, order, count):
    rng = random.Random(0)
    lines = [
        " ".join(f"w{int(rng.paretovariate(0.6))}" for _ in range(1 + n % 9)) for n in range(count)
    ]
    assert_scores_as_kenlm(estimated(tmp_path, lines, order))


@pytest.mark.parametrize("name", ["arpa/kenlm/test.arpa", "arpa/kenlm/test_nounk.arpa"])
def test_kenlms_own_models(real, name):
    assert_scores_as_kenlm(real(name))


@pytest.mark.parametrize("name", ["arpa/cmu/100.lm.gz", "arpa/cmu/turtle.lm", "an4/an4.lm"])
def test_cmus_models_score_as_kenlm_does_once_they_are_tidied(real, name, tmp_path):
    """KenLM refuses their prose and their spaces."""
    text = "".join(line for _, line in console.lines(real(name)))
    lines, order = [], 0
    for line in text[text.rindex("\\data\\") :].splitlines():
        order = int(line[1]) if "-grams:" in line else order
        if order and len(fields := line.split()) > 1:
            line = "\t".join([fields[0], " ".join(fields[1 : order + 1]), *fields[order + 1 :]])
        lines.append(line + "\n")
    tidy, original = loaded(tmp_path, "".join(lines)), load(real(name))
    assert tidy._keys == original._keys and tidy._log10s == original._log10s
    assert_scores_as_kenlm(tmp_path / "lm")


@pytest.mark.parametrize("has_valid", [False, True])
def test_a_run_gives_just_the_rows_that_it_trains_on(speech, tmp_path, has_valid):
    rows = [row | {"text": f"w{n}"} for n, row in enumerate(rows_of(speech[0])[:20])]
    corpus, run = write_lines(tmp_path / "m.jsonl", rows), tmp_path / "run"
    valid = ["--valid", write_lines(tmp_path / "v.jsonl", rows[:3])] if has_valid else []
    train(*SMALL, "--train", corpus, *valid, "--out", run, "--max-steps", 1)
    held = {row["text"] for row in read_lines(run / "valid.jsonl")}
    for source in run, run / "best.pt", run / "last.pt":
        lm.main(["train", str(source), str(tmp_path / "lm.arpa")])
        words = set(re.findall(r"w\d+", (tmp_path / "lm.arpa").read_text()))
        assert held and words == {row["text"] for row in rows} - held
    write_lines(corpus, rows[::-1])
    for source in run, (run / "best.pt").rename(tmp_path / "alone.pt"):
        lm.main(["train", str(source), str(tmp_path / "lm.arpa")])
        words = set(re.findall(r"w\d+", (tmp_path / "lm.arpa").read_text()))
        assert words == {row["text"] for row in rows} - held


def test_text_and_manifests_give_the_same_file(tmp_path):
    lines = ["Hello, world.", "<s> hello again </s>", "", "你好，世界"]
    expected = estimated(tmp_path, lines, 3).read_bytes()
    rows = [{"audio_filepath": "gone.wav", "text": line} for line in lines]
    lm.main(["train", str(write_lines(tmp_path / "m.jsonl", rows)), str(tmp_path / "lm.gz")])
    assert gzip.decompress((tmp_path / "lm.gz").read_bytes()) == expected
    assert "\t好 世 界\n".encode() in expected and b"\t<s> hello again\n" in expected


@pytest.mark.parametrize(
    ("output", "message"), [("lm.arpa", "has no words"), ("text", "also an input")]
)
def test_training_refuses_no_text_and_its_own_input(tmp_path, output, message):
    (tmp_path / "text").write_text("...\n")
    with pytest.raises(UserError, match=message):
        lm.main(["train", str(tmp_path / "text"), str(tmp_path / output)])


@pytest.mark.parametrize("line", ["{n}.wav|{text}", "10_7_{n}\t{text}", "{n}.wav,{text}"])
def test_a_table_gives_its_sentences_whatever_it_is_called(tmp_path, line):
    said = ["hello, world", "hello again"]
    expected = estimated(tmp_path, said, 3).read_bytes()
    table = "\n".join(line.format(n=n, text=text.replace(",", "")) for n, text in enumerate(said))
    (tmp_path / "transcripts.txt").write_text(table)
    lm.main(["train", str(tmp_path / "transcripts.txt"), str(tmp_path / "other.arpa")])
    assert (tmp_path / "other.arpa").read_bytes() == expected
