"""Splicing: cut an utterance before its words, and shuffle the pieces, sound and text together.

A model soon learns a few hours of sentences by heart, but shuffled ones force it to attend to the
sound (after Lam et al., 2021). The model's own output shows where the words are, so this runs in
the training loop, and not in the `DataLoader`'s workers.

Shapes: B utterances, T frames, U tokens, V vocabulary.
"""

import copy
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from augment import Chosen, hash_keys, mix, resize, to_uniform
from buckets import round_up
from config import Config
from data import Batch
from model import BLANK, HOP_SAMPLES, Encoder, Model, ctc_losses, to_device
from text import Tokenizer

_LONGEST_WORD = 9  # tokens. A longer one is cut within, too.
_LATE_FRAMES = 1.25  # by which the model's frames follow the sound


def make_aligner(model: Model, config: Config) -> Model:
    """The lower half of the model, which shares its weights.

    With a CTC loss at the middle block, that places the tokens as well as the whole does.
    """
    if not (config.splice and config.intermediate_weight and isinstance(model.encoder, Encoder)):
        return model
    half = copy.deepcopy(model, memo={id(weight): weight for weight in model.parameters()})
    del half.encoder.blocks[(len(half.encoder.blocks) + 1) // 2 :]
    return half


def splice_batch(batch: Batch, aligner: Model, tokenizer: Tokenizer, chance: float) -> Batch:
    """With each utterance's words in a new order. `chance` is that of a cut before a word.

    Like the effects, it grows with the clock, which is the share of the steps that are spliced.
    """
    assert batch.draws
    step_key = hash_keys(0, batch.global_batch.epoch, batch.global_batch.number)
    if to_uniform(step_key) >= batch.draws.clock:
        return batch
    tokens, counts = batch.tokens.numpy(), batch.token_lengths.numpy()
    spellings = np.array(tokenizer.spellings)[tokens]
    orders = draw_orders(spellings, counts, chance, batch.draws.keys)
    # CTC needs a frame between equal neighbours, and there may be none to spare for a new pair.
    shuffled = np.take_along_axis(tokens, orders, 1)
    fits = (np.diff(shuffled) == 0).sum(1) <= (np.diff(tokens) == 0).sum(1)
    chosen = np.flatnonzero(fits & (shuffled != tokens).any(1))
    if not len(chosen):
        return batch

    lengths, eighth = batch.sample_lengths[chosen], batch.boundary * HOP_SAMPLES // 8
    padded = resize(batch.waves[chosen], round_up(int(lengths.max()), eighth))  # for few shapes
    output = aligner.infer(padded, lengths, [batch.metadata[each] for each in chosen])
    targets = batch.tokens[chosen], batch.token_lengths[chosen]
    starts, ends, is_trusted = token_frames(output.log_probs, output.lengths, *targets)
    cuts = _cut_frames(starts, ends, spellings[chosen] == " ") * aligner.encoder.framing.hop_samples

    waves, new_tokens = batch.waves.numpy().copy(), tokens.copy()
    for place, samples in zip(chosen[is_trusted], cuts[is_trusted].astype(int), strict=True):
        wave, count = waves[place, : batch.sample_lengths.numpy()[place]], counts[place]
        sounds = np.split(wave, samples[: count - 1])  # one for each token
        wave[:] = np.concatenate([sounds[each] for each in orders[place, :count]])
        new_tokens[place] = shuffled[place]
    return replace(batch, waves=torch.from_numpy(waves), tokens=torch.from_numpy(new_tokens))


def draw_orders(spellings: ndarray, counts: ndarray, chance: float, keys: ndarray) -> ndarray:
    """(B, U): the places of each utterance's tokens, in their new order.

    `spellings` has each token's text, which for the first of a word begins with a space.
    """
    # Cut before words. Some languages have very long ones, or no spaces, so cut within those too,
    # though only before a letter: an accent or a vowel sign must stay with its own.
    size = spellings.shape[1]
    is_padding = np.arange(size) >= counts[:, None]
    begins_word = np.char.startswith(spellings, " ")
    words = (begins_word | is_padding | (np.arange(size) == 0)).cumsum()  # numbered over the batch
    is_in_long_word = (np.bincount(words)[words] > _LONGEST_WORD).reshape(-1, size)
    is_inner = is_in_long_word & np.char.isalpha(spellings.astype("U1"))
    draws = Chosen(counts, mix(keys, 2**32))  # unrelated to those of any entry
    is_cut = draws.uniform(size) < np.where(begins_word, chance, is_inner * chance / 2)
    is_cut[:, 1:] &= spellings[:, :-1] != " "  # a space stays with its word
    is_cut[:, 0] = False

    turns = np.take_along_axis(draws.uniform(size), is_cut.cumsum(1), 1)  # the same in a piece
    return np.where(is_padding, np.inf, turns).argsort(1, kind="stable")


def token_frames(
    log_probs: Tensor, lengths: Tensor, tokens: Tensor, token_lengths: Tensor
) -> tuple[ndarray, ndarray, ndarray]:
    """From (B, T, V): each token's first frame, the one after its last, and (B,) whether to trust.

    CTC's gradient for a token in a frame is the model's probability of it, minus the share of the
    transcript's paths that are on it there. If each place in the text is a token of its own, that
    share aligns the whole batch at once.
    """
    columns = to_device(F.pad(tokens, (1, 0), value=BLANK), log_probs.device)
    scores = log_probs.take_along_dim(columns[:, None], 2)  # (B, T, 1 + U)
    places = torch.arange(1, columns.shape[1]).repeat(len(tokens), 1)
    losses = ctc_losses(scores.requires_grad_(), lengths, places, token_lengths)
    [gradient] = torch.autograd.grad(losses.sum(), scores)
    is_predicted = scores == log_probs.amax(2, keepdim=True)
    tables = torch.stack([scores.detach().exp() - gradient, is_predicted]).cpu().numpy()
    is_real = np.arange(scores.shape[1]) < lengths.numpy()[:, None]
    is_real &= (lengths >= token_lengths).numpy()[:, None]  # or it fits only once slowed down
    shares, predicted = np.where(is_real[..., None], tables[..., 1:], 0)

    durations = shares.sum(1)  # (B, U)
    middles = (np.arange(shares.shape[1]) + 0.5) @ shares / durations.clip(1e-3)
    # Cuts by guesswork would mislead the model.
    is_trusted = (shares * predicted).sum((1, 2)) >= token_lengths.numpy() / 3
    return middles - durations / 2, middles + durations / 2, is_trusted


def _cut_frames(starts: ndarray, ends: ndarray, is_space: ndarray) -> ndarray:
    """(B, U - 1): half-way between neighbours, passing over a space, which has no sound."""
    sounds_start = np.where(is_space, np.roll(starts, -1, 1), starts)
    halfway = (ends[:, :-1] + sounds_start[:, 1:]) / 2
    return np.maximum.accumulate((halfway - _LATE_FRAMES).clip(0), axis=1)
