import itertools
import math

import pytest
import torch
import torchaudio
from helpers import SEED, rows_of, train

import decode
import transcribe
from audio import read
from console import UserError
from decode import Trained
from extras.heads import transducer as heads
from extras.heads.attention import AttentionDecoder
from extras.heads.rescoring import Rescoring
from extras.heads.transducer import Transducer
from harness import checkpoint, decode_command
from harness.loading import load_model
from model import Encoder, Model, Output

LENGTHS, TOKEN_LENGTHS = torch.tensor([23, 9, 1, 14]), torch.tensor([7, 0, 3, 5])
DECODERS = {
    "attention": lambda: AttentionDecoder(11, 16, 2, 0.0),
    "transducer": lambda: Transducer(11, 16, 0.0),
}


def batch():
    torch.manual_seed(0)
    tokens = torch.randint(1, 11, (4, 7)) * (torch.arange(7) < TOKEN_LENGTHS[:, None])
    return torch.randn(4, 23, 16, requires_grad=True), LENGTHS, tokens, TOKEN_LENGTHS


def whole_logits(transducer, encoded, tokens):
    return transducer._join(*transducer._sides(encoded, tokens))


@pytest.mark.parametrize("cells", [1, 2000, 10**9])
def test_the_transducers_loss_and_gradient_are_torchaudios(monkeypatch, cells):
    monkeypatch.setitem(heads._CHUNK_CELLS, "cpu", cells)
    encoded, lengths, tokens, token_lengths = batch()
    transducer = DECODERS["transducer"]()
    ours = transducer.losses(encoded, lengths, tokens, token_lengths)
    theirs = torchaudio.functional.rnnt_loss(
        whole_logits(transducer, encoded, tokens), tokens.int(), lengths.int(), token_lengths.int(),
        blank=0, reduction="none",
    )  # fmt: skip
    torch.testing.assert_close(ours, theirs)
    weights = [encoded, *transducer.parameters()]
    gradients = (
        torch.autograd.grad(loss @ torch.arange(1.0, 5), weights) for loss in (ours, theirs)
    )
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_the_transducers_loss_is_the_sum_over_all_paths():
    transducer, encoded, tokens = (
        DECODERS["transducer"](),
        torch.randn(1, 4, 16),
        torch.tensor([[3, 3, 5]]),
    )
    probabilities, total = whole_logits(transducer, encoded, tokens)[0].softmax(-1), 0
    for frames in itertools.combinations_with_replacement(
        range(4), 3
    ):  # at which each token is said
        path = [probabilities[t, u, tokens[0, u]] for u, t in enumerate(frames)]
        path += [probabilities[t, sum(each <= t for each in frames), 0] for t in range(4)]
        total += torch.stack(path).prod()
    loss = transducer.losses(encoded, torch.tensor([4]), tokens, torch.tensor([3]))
    torch.testing.assert_close(loss[0], -total.log())


def test_the_joiners_table_is_not_kept():
    transducer, kept = Transducer(500, 16, 0.0), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: kept.append(x.numel()) or x, lambda x: x
    ):
        transducer.losses(*batch())
    assert sum(kept) < 4 * 23 * 8 * 500 / 10


@pytest.mark.parametrize("head", DECODERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_only_rounds(head, dtype):
    inputs, decoder = batch(), DECODERS[head]()
    exact = decoder.losses(*inputs)
    with torch.autocast("cpu", dtype):
        mixed = decoder.losses(*inputs)
    torch.testing.assert_close(mixed, exact, rtol=0.01, atol=0)
    first, second = (torch.autograd.grad(x.sum(), inputs[0])[0] for x in (exact, mixed))
    assert (first - second).norm() < 0.03 * first.norm()


@pytest.mark.parametrize("head", DECODERS)
def test_padding_changes_nothing_and_every_weight_learns(head):
    (encoded, lengths, tokens, counts), decoder = batch(), DECODERS[head]()
    together = decoder.losses(encoded, lengths, tokens, counts)
    for row, (frames, count) in enumerate(zip(lengths, counts, strict=True)):
        alone = encoded[None, row, :frames], frames[None], tokens[None, row, :count], count[None]
        torch.testing.assert_close(decoder.losses(*alone)[0], together[row])
    together.sum().backward()
    assert all(weight.grad.any() for weight in decoder.parameters())


def test_attention_cannot_see_the_token_that_it_predicts():
    (encoded, lengths, tokens, _), decoder = batch(), DECODERS["attention"]()
    other = tokens.clone()
    other[:, 4] += 1 - 2 * (other[:, 4] == 10)
    first, second = (decoder(encoded, lengths, each)[0] for each in (tokens, other))
    torch.testing.assert_close(first[:, :5], second[:, :5])
    assert not torch.allclose(first[:, 5], second[:, 5])


def test_batched_greedy_search_is_the_plain_loop():
    (encoded, lengths, _, _), transducer = batch(), DECODERS["transducer"]()
    transducer.head.bias.data[0] += 0.6
    found = transducer.greedy(encoded, lengths)
    for row, length in enumerate(lengths):
        frame, said, before = 0, [], 0
        while frame < length:
            logits = whole_logits(
                transducer, encoded[None, row], torch.tensor([said], dtype=torch.long)
            )
            best = int(logits[0, frame, -1].argmax())
            if best and len(said) < before + heads._MOST_TOKENS_A_FRAME:
                said.append(best)
            else:
                frame, before = frame + 1, len(said)
        assert found[row] == said
    assert any(found)


@pytest.mark.parametrize("head", DECODERS)
def test_a_head_added_to_a_run_learns_to_recognise_with_no_help_from_ctc(
    trained, speech, tmp_path, head
):
    flags = ["--train", speech[1], "--valid", speech[1], "--init", trained, "--out", tmp_path]
    # At 120 steps a transducer knows the texts, but spreads a token's probability over so many
    # frames that the blank wins in each, and greedy search stops short. By 300 it has peaks.
    steps = 300 if head == "transducer" else 150
    train(*flags, *SEED, "--head", head, "--max-steps", steps, "--batch-seconds", 6, "--lr", 0.01,
          "--dropout", 0, "--augment", "none")  # fmt: skip
    model, tokenizer, *_ = load_model(tmp_path / "last.pt", torch.device("cpu")).recogniser.trained
    rows, alone = rows_of(speech[1]), []
    for row in rows:
        wave = read(row["audio_filepath"])
        output = model.infer(wave[None], torch.tensor([len(wave)]))
        [tokens] = model.decoder.greedy(output.encoded, output.lengths)
        alone.append(tokenizer.decode(tokens))
    recognise = transcribe.load(tmp_path / "last.pt", mode=head, beam=4)
    rescored = [recognise(row["audio_filepath"]) for row in rows]
    for said in alone, [each.text for each in rescored]:
        assert decode.count_errors([row["text"] for row in rows], said).cer < 0.15
    assert all(word.end > word.start for each in rescored for word in each.words)


@pytest.mark.parametrize("head", DECODERS)
def test_rescoring_lets_the_second_head_overrule_ctc(trained, head):
    tokenizer = checkpoint.load(trained).tokenizer
    (space, g, o), n = tokenizer.encode("go"), tokenizer.encode("no")[1]
    probabilities = torch.full((1, 3, len(tokenizer)), 1e-9)
    probabilities[0, [0, 1, 1, 2], [space, g, n, o]] = torch.tensor([1, 0.6, 0.4, 1])

    class Decoder(torch.nn.Module):
        def losses(self, encoded, lengths, tokens, token_lengths):
            return 3.0 * (tokens[:, 1] != n)

        def greedy(self, encoded, lengths):
            return [tokenizer.encode("far too long")]

    model = Model(Encoder("conformer", 1, 8, 4), len(tokenizer), Decoder())
    search = Rescoring(Trained(model, tokenizer, head), 4, mode=head).search
    (found,) = search(Output(probabilities.log(), torch.tensor([3]), torch.zeros(1, 3, 2)))
    assert [each.text for each in found] == ["no", "go"]
    expected = [0.5 * math.log(0.4), 0.5 * math.log(0.6) - 1.5]
    assert [each.score for each in found] == pytest.approx(expected, abs=1e-4)


def test_a_row_too_long_to_rescore_is_refused_at_once(small, speech, tmp_path, monkeypatch):
    train(*small, "--head", "transducer", "--max-steps", 1, "--out", tmp_path)
    monkeypatch.setattr("harness.scoring.LONGEST_SECONDS", 1)
    words = [str(tmp_path), str(speech[1]), "--mode", "transducer"]
    decode_command.main(words)  # its own greedy search has no such limit
    with pytest.raises(UserError, match="valid.jsonl:.* a second head can rescore"):
        decode_command.main([*words, "--beam", "2"])


def test_a_missing_head_is_named(trained):
    with pytest.raises(UserError, match="no attention head.*--head attention"):
        transcribe.load(trained, mode="attention")
