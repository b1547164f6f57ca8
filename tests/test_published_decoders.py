"""The decoders of Parakeet TDT and Whisper against transformers, and as the commands use them."""

import json

import pytest
import soundfile
import torch
import transformers
from helpers import decoded, read_lines, rows_of, write_lines
from hypothesis import given
from hypothesis import strategies as st
from stand_ins import TDT_PIECES, saved_with_decoder, transformers_tokens
from torch.nn.utils.rnn import pad_sequence
from transformers.loss.loss_tdt import tdt_loss

import audio
import export
import transcribe
from console import UserError
from extras.decoders import segments, tdt, whisper_search
from extras.decoders.vocabulary import DecodedToken
from harness.hold_out import History
from harness.loading import Transcriber, load


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By family: the folder, and transformers' model, feature extractor and tokenizer."""
    folders = {family: tmp_path_factory.mktemp(family) for family in ("tdt", "whisper")}
    return {family: (x, *saved_with_decoder(x, family)) for family, x in folders.items()}


@pytest.fixture(scope="module")
def waves(speech):
    return [audio.read(row["audio_filepath"]) for row in rows_of(speech[1])[:4]]


def heard_together(recogniser, waves):
    lengths = torch.tensor([len(wave) for wave in waves])
    return recogniser.model.infer(pad_sequence(waves, True, 0.3), lengths)


def our_tokens(recogniser, waves):
    said = recogniser.decoded([heard_together(recogniser, waves)])
    return [[each.token for each in row] for row in said]


@given(st.data())
def test_the_sum_over_tdt_paths_and_its_gradient_equal_transformers(data):
    shapes = data.draw(st.lists(st.tuples(st.integers(1, 7), st.integers(0, 5)), min_size=1))[:3]
    frames, counts = torch.tensor(shapes).T
    torch.manual_seed(data.draw(st.integers(0, 99)))
    logits = torch.randn(len(shapes), frames.max(), counts.max() + 1, 4 + 5, requires_grad=True)
    tokens = torch.randint(3, (len(shapes), counts.max() + 1))
    expected = tdt_loss(
        logits[..., :4], logits[..., 4:], tokens[:, :-1], frames, counts, 3, range(5), 0, "none"
    )
    of_tokens, of_durations = logits[..., :4].log_softmax(3), logits[..., 4:].log_softmax(3)
    of_next = of_tokens.gather(3, tokens[:, None, :, None].expand(-1, frames.max(), -1, -1))
    moves = torch.cat([of_tokens[..., 3:], of_next, of_durations], 3)
    found = -tdt.path_sums(moves, frames, counts)
    torch.testing.assert_close(found, expected)
    grads = (torch.autograd.grad(each.sum(), logits)[0] for each in (found, expected))
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["tdt", "whisper"])
def test_a_padded_batch_has_the_losses_and_gradients_of_transformers(
    models, waves, monkeypatch, family
):
    monkeypatch.setitem(tdt._CHUNK_POINTS, "cpu", 7)
    folder, reference, extractor, _ = models[family]
    model = load(folder, device="cpu", language="fr" if family == "whisper" else None).model
    written = [[20, 21, 20, 30], [14], [15, 15, 16, 17, 18, 19, 25]]
    output = heard_together(load(folder, device="cpu"), waves[:3])
    frames = model.decoder_frames(output.lengths)
    states = [each.states for each in output.encoded] if family == "whisper" else output.encoded
    found = model.decoder.losses(torch.stack(list(states)), frames, written)
    found.sum().backward()

    reference.zero_grad()
    for wave, tokens, loss in zip(waves, written, found, strict=False):
        inputs = extractor(wave.numpy(), sampling_rate=16000, return_tensors="pt")
        if family == "tdt":
            before, labels, count = [len(TDT_PIECES), *tokens], tokens, len(tokens)
        else:
            before, count = [257, 259, 262, 263, *tokens], len(tokens) + 1
            labels = [-100] * 3 + [*tokens, 256]
        given = {"decoder_input_ids": torch.tensor([before]), "labels": torch.tensor([labels])}
        expected = count * reference(**inputs, **given).loss
        expected.backward()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    theirs = {name.removeprefix("model."): x for name, x in reference.named_parameters()}
    for name, weight in model.decoder.named_parameters():
        if name == "embed_tokens.weight":  # which is frozen
            continue
        [(ours, its)] = [pair for pair in model.decoder.NAMES.items() if name.startswith(pair[0])]
        expected = theirs[its + name.removeprefix(ours)].grad
        torch.testing.assert_close(weight.grad, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("family", "options"), [("tdt", {}), ("whisper", {}), ("whisper", {"language": "fr"})]
)
def test_a_padded_batch_has_the_greedy_tokens_of_transformers(
    models, waves, monkeypatch, family, options
):
    monkeypatch.setattr(segments, "unlooped", list)  # a random model never ends
    monkeypatch.setattr(whisper_search, "_SPARE_CHARACTERS", 999)
    folder, reference, extractor, _ = models[family]
    found = our_tokens(load(folder, device="cpu", **options).recogniser, waves)
    assert found == [transformers_tokens(reference, extractor, x, **options) for x in waves]
    assert all(found) and len(set(map(tuple, found))) > 1


def test_training_on_a_sample_of_the_padding_gives_the_loss_of_all_of_it(models, waves):
    """Where its frames are all alike, as they are with no positions, the sample is exact."""
    model = load(models["whisper"][0], device="cpu", language="en").model
    table, wave = model.encoder.embed_positions.weight.data, waves[0][None, :12_800]
    table[45:] = table[45]
    model.encoder.conv1.weight.data[..., 2] = 0  # or the last frame would know of the edge
    model.encoder.conv2.weight.data[..., 2] = 0
    features = model.encoder.features(wave, torch.tensor([12_800]))
    whole, part = (model.encoder.train(mode).published(*features) for mode in (False, True))
    assert part.shape[1] < whole.shape[1] / 2
    torch.testing.assert_close(part[:, :60], whole[:, :60], atol=1e-4, rtol=0)
    losses = (model.decoder.losses(each, [40], [[20, 21, 22]]) for each in (whole, part))
    torch.testing.assert_close(*losses)


def test_a_language_keeps_parakeet_to_its_script(models, waves):
    free, latin, cyrillic = (
        load(models["tdt"][0], device="cpu", language=code) for code in (None, "es", "ru")
    )
    for recogniser in free, latin:
        recogniser.model.decoder.head.bias.data[TDT_PIECES.index("▁да")] += 50
    assert "да" in free(waves[0], 16000).text
    assert latin(waves[0], 16000).text.isascii()
    assert not any(char.isascii() and char.isalpha() for char in cyrillic(waves[0], 16000).text)


@pytest.mark.parametrize("family", ["tdt", "whisper"])
def test_silence_and_steady_noise_give_no_words(models, waves, family):
    recogniser = load(models[family][0], device="cpu").recogniser
    quiet = [torch.zeros(32_000), 0.01 * torch.randn(32_000), torch.zeros(1), torch.zeros(0)]
    found = our_tokens(recogniser, [waves[0], *quiet])
    assert found[0] and found[1:] == [[]] * 4
    assert Transcriber(recogniser, History())(torch.zeros(160_000), 16000).text == ""


@given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 5), st.integers(12, 40))
def test_a_loop_is_cut_to_one_round(before, period, length):
    tokens = [*before, *(10 + place % period for place in range(length))]
    found = segments.unlooped([DecodedToken(token, 1.0) for token in tokens])
    assert [each.token for each in found] == tokens[: len(before) + period]


def test_whisper_stops_a_loop(models, waves):
    recogniser = load(models["whisper"][0], device="cpu").recogniser
    decoder = recogniser.model.decoder
    decoder.layer_norm.weight.data.zero_()  # so it writes one token for ever
    decoder.layer_norm.bias.data = decoder.embed_tokens.weight.data[64].clone()
    decoder.embed_tokens.weight.data[64] *= 9
    assert Transcriber(recogniser, History())(waves[0], 16000).text == "a"


def test_parakeet_times_its_words_by_its_frames(models, waves):
    recogniser = load(models["tdt"][0], device="cpu").recogniser
    said = [("▁R", 0.08, 0.24), ("e", 0.24, 0.32), ("d", 0.32, 0.4), (",", 0.8, 0.88)]
    said += [("▁on", 1.2, 1.52), ("e", 1.52, 1.6)]
    words = recogniser.words(
        [DecodedToken(TDT_PIECES.index(x), 0.5, *times) for x, *times in said], 10
    )
    assert words == [("Red,", 10.08, 10.4, 0.125), ("one", 11.2, 11.6, 0.25)]
    text, words, duration = Transcriber(recogniser, History())(torch.cat(waves * 6), 16000)
    assert " ".join(each.word for each in words) == text and words[-1].end > duration - 3


def test_an_untrained_whisper_labels_a_corpus_and_says_that_it_has_no_times(models, speech, capsys):
    folder, sound = str(models["whisper"][0]), rows_of(speech[1])[0]["audio_filepath"]
    text, words, duration = transcribe.load(folder)(sound)
    assert text and not words
    transcribe.main([folder, sound, "--format", "manifest"])
    [row] = map(json.loads, capsys.readouterr().out.splitlines())
    assert row["text"] == text and row["duration"] == pytest.approx(duration, abs=0.05)
    for kind in "json", "eaf", "textgrid":
        with pytest.raises(UserError, match="no word times.* srt.* needs a CTC head"):
            transcribe.main([folder, sound, "--format", kind])


@pytest.mark.parametrize("family", ["tdt", "whisper"])
def test_decoding_scores_normalised_text_with_the_raw_wer_beside_it(
    models, speech, tmp_path, capsys, family
):
    folder, said = models[family][0], tmp_path / "said.jsonl"
    decoded(capsys, folder, speech[1], "--output", said)
    rows = [row for row in read_lines(said) if any(map(str.isalpha, row["pred_text"]))]
    for change, is_raw_right in (str, True), ("{}!".format, False):
        manifest = write_lines(tmp_path / "m", [x | {"text": change(x["pred_text"])} for x in rows])
        scores, printed = decoded(capsys, folder, manifest, "--by", "speaker")
        assert (scores["wer"], scores["raw_wer"] == 0) == (0, is_raw_right) and "raw WER" in printed


def test_what_an_untrained_decoder_cannot_do_is_refused(models, trained, speech, tmp_path):
    folder = models["whisper"][0]
    refused = [("tdt", {"beam": 4}), ("tdt", {"hotwords": "absent"})]
    for family, options in *refused, ("whisper", {"mode": "ctc"}), ("whisper", {"lm": "absent"}):
        with pytest.raises(UserError, match="needs a CTC head"):
            load(models[family][0], **options)
    with pytest.raises(UserError, match="needs a CTC head"):
        transcribe.load(folder)(rows_of(speech[1])[0]["audio_filepath"], text="red")
    with pytest.raises(UserError, match="needs a CTC head"):
        export.main([str(folder), str(tmp_path)])
    with pytest.raises(UserError, match="does not know --language de. It has en fr ml"):
        load(folder, language="de")
    with pytest.raises(UserError, match="does not know --language ja"):
        load(models["tdt"][0], language="ja")
    with pytest.raises(UserError, match="--language takes a code"):
        load(trained, language="english")


def test_whisper_tiny_writes_what_transformers_writes(real):
    name = "openai/whisper-tiny"
    try:
        reference = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    rows = sorted(rows_of(real("librispeech/dev-clean-2.jsonl")), key=lambda row: row["duration"])
    waves = [soundfile.read(rows[i]["audio_filepath"], dtype="float32")[0] for i in (3, 200)]
    waves = [torch.from_numpy(wave) for wave in waves]
    found = our_tokens(load(name, device="cpu").recogniser, waves)
    theirs = (transformers_tokens(reference, extractor, x, return_timestamps=True) for x in waves)
    assert found == [[token for token in each if token < 50_257] for each in theirs]
