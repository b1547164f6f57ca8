from helpers import read_lines

from extras import synth


def test_validation_has_other_voices_and_sentences(speech):
    train, valid = map(read_lines, speech)
    for column in "speaker", "text":
        assert not {row[column] for row in train} & {row[column] for row in valid}


def test_it_is_the_same_every_time(speech, tmp_path):
    again, _ = synth.make_corpus(tmp_path, 2, 1)
    name = read_lines(again)[1]["audio_filepath"]
    assert (tmp_path / name).read_bytes() == (speech[0].parent / name).read_bytes()
