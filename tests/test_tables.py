import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from console import UserError
from extras.corpus import columns, tables


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def records(content):
        content = content.encode() if isinstance(content, str) else content
        path = folder / ("m.gz" if content.startswith(b"\x1f\x8b") else "m")
        path.write_bytes(content)
        found = tables.records(path)
        return [(n, each if isinstance(each, str) else columns.by_role(each)) for n, each in found]

    return records


def texts(records):
    return [record["text"] or "" for _, record in records]


@pytest.mark.parametrize(
    "sentences",
    [
        ['"An open quote', "the second", 'the third"'],
        ['"Hi," she said.', '"All of it."', '"Well, all of it."', 'A "word".'],
        ["nan", "null", "123", "", "1.50", "NA"],
    ],
)
@pytest.mark.parametrize("doubled", [False, True])
def test_both_common_voice_styles_give_the_sentences_as_written(read, sentences, doubled):
    cells = ['"' + s.replace('"', '""') + '"' if doubled and '"' in s else s for s in sentences]
    lines = ["client_id\tpath\tsentence\tup_votes"] + [
        f"x\t{n}.mp3\t{cell}\t2" for n, cell in enumerate(cells)
    ]
    assert texts(read("\n".join(lines))) == sentences


def test_quotes_in_a_csv(read):
    content = 'path,text\na.wav,"one, two"\nb.wav,"never closed\n'
    content += 'c.wav,typed, by hand\nd.wav,"two\nlines"\ne.wav,end"\n'
    assert texts(read(content)) == [
        "one, two",
        '"never closed',
        "typed, by hand",
        "two\nlines",
        'end"',
    ]
    assert [number for number, _ in read(content)] == [2, 3, 4, 5, 7]


def test_an_ambiguous_row_names_the_cause(read):
    assert "4 cells for 3 columns" in read("path,duration,text\na.wav,2,5,hello")[0][1]


def test_json_numbers_stay_the_text_that_was_typed(read):
    content = '{"path": "a", "text": 1.50}\n{"path": "a", "text": "nan"}'
    assert texts(read(content)) == ["1.50", "nan"]


CLEAN = "path,duration,text\na.wav,1.5,déjà vu\nb.wav,2,no\n"
ROWS = [
    {"path": "a.wav", "duration": "1.5", "text": "déjà vu"},
    {"path": "b.wav", "duration": "2", "text": "no"},
]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",,\n") + ",,,,\n\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        "My corpus\nmade in May,,\n\n" + CLEAN,
        ",Path,Duration (s),Text\n0,a.wav,1.5,déjà vu\n1,b.wav,2,no",
        CLEAN.replace("b.wav", "path,duration,text\nb.wav"),
        gzip.compress(CLEAN.encode(), mtime=0),
        gzip.compress(JSON_LINES.encode("utf-8-sig"), mtime=0),
        JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps(dict(zip("xy", ROWS, strict=True))),
        json.dumps(dict(zip("xy", ROWS, strict=True)), indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "[\n" + JSON_LINES.replace("}", "},") + "]",
    ],
)
def test_ordinary_files_give_the_clean_rows(read, content):
    assert [record for _, record in read(content)] == ROWS


def test_one_bad_json_line_is_one_bad_row_even_the_first(read):
    records = read('{"path": "cut\n' + JSON_LINES + "[1]\n")
    assert [(number, isinstance(record, dict)) for number, record in records] == [
        (1, False),
        (2, True),
        (3, True),
        (4, False),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            ("path,text\n" + "a.wav,no\n" * 3000 + "b.wav,déjà").encode("cp1252"),
            "m:3002: .*legacy code page.*Save the file as UTF-8",
        ),
        ("one,two\nthree,four", "m:1: found no header"),
        ("path,text,Text\na.wav,b,c", "two columns"),
        (json.dumps(ROWS, indent=2)[:-20], "not valid JSON"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "archive is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_says_where_and_why(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


sentences = st.lists(
    st.text(st.sampled_from("ab ,;\"'é\\{"), max_size=12).map(str.strip), min_size=1, max_size=6
)


@given(st.lists(st.text('ab ,"\n', max_size=9), min_size=1, max_size=5), st.permutations(range(3)))
def test_line_breaks_in_quoted_cells_lose_no_row(read, said, order):
    file = io.StringIO()
    rows = [["path", "text", "duration"]] + [[f"{n}.wav", text, "1"] for n, text in enumerate(said)]
    csv.writer(file).writerows([row[i] for i in order] for row in rows)
    assert texts(read(file.getvalue())) == [text.strip() for text in said]


@pytest.mark.parametrize(
    "content",
    [
        "/data\na.wav\t108412\nb.wav\t96000\n",
        "a.wav,1.5\nb.wav,2\n",
        "a.wav|a.txt\nb.wav|b.txt\n",
        "a.wav\tspk1\nb.wav\tspk2\n",
        "a.wav\tchien\tthe dog\nb.wav\tchat\tthe cat\n",
        "a.wav|le chien|my own dog\nb.wav|un chat|the kitten\n",
        "a.wav,4,1.5,one\na.wav,9,2,two\n",
        "Datei;Dauer;Text\na.wav;1,5;guten Tag\nb.wav;2,0;bis bald\n",
        "Fichier\tLocuteur\na.wav\tAnne\nb.wav\tMarc\n",
    ],
)
def test_uncertain_columns_are_refused_with_the_names_that_are_known(read, content):
    with pytest.raises(UserError, match=r"(?s)m:1: found no header.*file_name.*sentence.*dur"):
        read(content)


@given(
    sentences,
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.permutations(range(3)),
)
def test_whatever_a_csv_writer_wrote_reads_back(read, said, delimiter, quoting, order):
    file = io.StringIO()
    rows = [["path", "text", "duration"]] + [[f"{n}.wav", text, "1"] for n, text in enumerate(said)]
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(
        [row[i] for i in order] for row in rows
    )
    assert texts(read(file.getvalue())) == said


@given(st.lists(st.text(), min_size=1, max_size=5), st.booleans(), st.sampled_from([None, 1]))
def test_any_text_survives_json(read, said, escaped, indent):
    rows = [{"audio_filepath": "a.wav", "text": text} for text in said]
    assert texts(read("\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows))) == said
    assert texts(read(json.dumps(rows, ensure_ascii=escaped, indent=indent))) == said


@given(sentences)
def test_bare_quotes_never_lose_a_row(read, said):
    records = read(
        "path\tsentence\tvotes\n" + "".join(f"{n}.mp3\t{text}\t1\n" for n, text in enumerate(said))
    )
    assert [record["path"] for _, record in records] == [f"{n}.mp3" for n in range(len(said))]


@given(st.lists(st.text("ab ',.", min_size=1, max_size=9), min_size=1, max_size=6), st.booleans())
def test_a_table_with_no_header_gives_its_sentences(read, endings, has_speakers):
    said = [f"so I said {ending}".strip() for ending in endings]
    for delimiter in "\t|":
        rows = ([f"{n}.wav", *["p1"] * has_speakers, text] for n, text in enumerate(said))
        assert texts(read("\n".join(map(delimiter.join, rows)))) == said
