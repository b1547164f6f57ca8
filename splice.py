"""Splicing: cut an utterance before its words, and shuffle the pieces, sound and text together.

A model soon learns a few hours of sentences by heart, but shuffled ones force it to attend to the
sound (after Lam et al., 2021). The model's own output shows where the words are, so this runs in
the training loop, and not in the `DataLoader`'s workers.

Shapes: T frames, V vocabulary.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torchaudio.functional import forced_align

from augment import Chosen, mix, resize
from buckets import round_up
from data import Batch
from model import HOP_SAMPLES, Model
from text import Tokenizer, frames_needed


def splice_batch(batch: Batch, model: Model, tokenizer: Tokenizer, chance: float) -> Batch:
    """With each utterance's words in a new order. `chance` is that of a cut before a word."""
    assert batch.draws
    eighth = batch.boundary * HOP_SAMPLES // 8  # pad to a multiple of this, for few shapes
    padded = resize(batch.waves, round_up(batch.waves.shape[1], eighth))
    output = model.infer(padded, batch.sample_lengths, batch.metadata)
    log_probs, hop = output.log_probs.cpu(), model.encoder.framing.hop_samples
    waves, texts = batch.waves.clone(), batch.tokens.clone()
    for place, frames in enumerate(output.lengths.tolist()):
        wave = waves[place, : batch.sample_lengths[place]]
        tokens = texts[place, : batch.token_lengths[place]]
        needed = frames_needed(tokens.tolist())
        if not 1 < needed <= frames:  # nothing to shuffle, or it fits only once slowed down
            continue
        spellings = np.array([tokenizer.spellings[each] for each in tokens.tolist()])
        key = batch.draws.keys[place, None]
        new_wave, new_tokens = splice_utterance(
            wave, tokens, spellings, log_probs[place, :frames], hop, chance, key
        )
        # New neighbours may be equal tokens, which would need one frame more.
        if frames_needed(new_tokens.tolist()) <= needed:
            wave[:], tokens[:] = new_wave, new_tokens
    return replace(batch, waves=waves, tokens=texts)


def splice_utterance(
    wave: Tensor, tokens: Tensor, spellings: ndarray, log_probs: Tensor, hop_samples: int,
    chance: float, key: ndarray,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Cut the wave and the tokens at the same places, by the model's `log_probs` (T, V).

    `spellings` has each token's text, which for the first of a word begins with a space.
    """
    # Forced alignment: the likeliest token for each frame, given that they must spell this text.
    path, _ = forced_align(log_probs[None], tokens[None])
    is_predicted = log_probs.argmax(1) == path[0]
    if is_predicted[path[0] > 0].sum() < len(tokens) / 3:  # cuts by guesswork would mislead it
        return wave, tokens
    path = np.pad(path[0].numpy(), 1)  # with a blank, which is 0, at each end
    changes = np.flatnonzero(np.diff(path))
    starts = changes[path[changes + 1] > 0]  # each token's first frame
    ends = changes[path[changes] > 0]  # and the one after its last

    # Cut before words. Some languages have very long ones, or no spaces, so cut within those too,
    # though only before a letter: an accent or a vowel sign must stay with its own.
    begins_word, is_space = np.char.startswith(spellings, " "), spellings == " "
    words = begins_word.cumsum()  # the number of each token's word
    is_inner = (np.bincount(words)[words] > 9) & np.char.isalpha(spellings.astype("U1"))
    chances = np.where(begins_word, chance, is_inner * chance / 2)
    draws = Chosen(np.zeros(1), mix(key, 2**32))  # unrelated to those of any entry
    is_cut = draws.uniform(len(tokens))[0] < chances
    cuts = 1 + np.flatnonzero(is_cut[1:] & ~is_space[:-1])  # the tokens that begin a new piece

    # In time, a cut is half-way between its neighbours, passing over a space, which has no sound.
    middles = (ends[cuts - 1] + starts[cuts + is_space[cuts]]) / 2
    samples = (middles - 1.25).clip(0) * hop_samples  # the model's frames are that many late
    sounds = wave.tensor_split(samples.astype(int).tolist())
    texts = tokens.tensor_split(cuts.tolist())
    order = draws.uniform(len(texts))[0].argsort()
    return torch.cat([sounds[i] for i in order]), torch.cat([texts[i] for i in order])
