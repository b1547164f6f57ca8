"""What Parakeet, Whisper and w2v-BERT share: log-mels in, and layers of which the top ones train.

The frozen layers take most of a step. When nothing augments their input, they would compute the
same for an utterance in every epoch, so on a CPU their output is remembered (`states.py`).

Shapes: B utterances, S samples, T frames, M mels, D width.
"""

from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from extras.pretrained import states
from model import (
    HOP_SAMPLES,
    SAMPLE_RATE,
    WINDOW_SAMPLES,
    AnyEncoder,
    Augment,
    frame_count,
    no_augment,
    non_padding_mask,
)

_MASK_SAMPLES = 320  # `encoder_mask` works on frames of 20 ms


@cache
def slaney_filters(bins: int, mels: int, device: torch.device) -> Tensor:
    filters = torchaudio.functional.melscale_fbanks(
        bins, 0, SAMPLE_RATE / 2, mels, SAMPLE_RATE, "slaney", "slaney"
    )
    return filters.to(device)


def power(padded: Tensor, window: Tensor, fft_samples: int) -> Tensor:
    """Waveforms with half a window added at each end, to (B, T, frequency bins)."""
    spectra = torch.fft.rfft(padded.unfold(1, WINDOW_SAMPLES, HOP_SAMPLES) * window, fft_samples)
    return spectra.real.square() + spectra.imag.square()


class Layered(AnyEncoder):
    layout: dict[str, Any]
    layers: nn.ModuleList  # the published ones
    subsampling_modules: list[nn.Module]  # what comes before those
    piece_frames: int  # of mels, the most that those take at once
    mask_samples: int  # between the frames that `encoder_mask` hides
    domains = {"signal", "spectrogram", "features", "encoder"}
    takes_fragments = True

    def __init__(self, layout: dict[str, Any]) -> None:
        super().__init__()
        self.layout, self._first_trained = layout, 0
        self.states_folder: Path | None = None

    # A family supplies these.

    def _power(self, waves: Tensor, mask: Tensor) -> Tensor:
        raise NotImplementedError

    def _log_mels(self, power: Tensor, mask: Tensor) -> Tensor:
        raise NotImplementedError

    def _subsample(self, mels: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _through(self, layers: Iterable[nn.Module], x: Tensor, mask: Tensor) -> Tensor:
        raise NotImplementedError

    def _unused_frames(self, sample_lengths: Tensor) -> Tensor | int:
        """How many fewer frames it was trained with than `frame_count` gives."""
        return 1

    def calibrate(self, waves: Iterable[Tensor]) -> None:
        """Before step 1, with a few of the corpus's waveforms."""

    def train_top(self, layers: int, states_folder: Path | None = None) -> None:
        """Freeze all below these. Give a folder only if the input is the same in each epoch."""
        self._first_trained = len(self.layers) - layers
        if self._first_trained:
            freeze(self._frozen_modules())
            self.states_folder = states_folder

    def _frozen_modules(self) -> nn.Module:
        return nn.ModuleList([*self.subsampling_modules, *self.layers[: self._first_trained]])

    @cached_property
    def _frozen_digest(self) -> str:
        return states.digest(self._frozen_modules().state_dict().values())[:20]

    def features(
        self, waves: Tensor, sample_lengths: Tensor, augment: Augment = no_augment
    ) -> tuple[Tensor, ...]:
        """Log-mels (B, T, M) and their lengths. Training adds (B, T', D), 0 where to mask."""
        waves, sample_lengths = augment("signal", waves, sample_lengths)
        waves, dtype = F.pad(waves, (0, max(WINDOW_SAMPLES - waves.shape[1], 0))), waves.dtype
        if self.states_folder and waves.is_cpu:
            # So that the mels, which name the states, are alike in any batch.
            waves = waves.double()
        spectra = self._power(waves, non_padding_mask(sample_lengths, waves.shape[1], waves.device))
        spectra, lengths = augment("spectrogram", spectra, frame_count(sample_lengths))
        spectra = spectra[:, :-1]
        lengths = (lengths - self._unused_frames(sample_lengths)).clamp(min=1)
        mask = non_padding_mask(lengths, spectra.shape[1], waves.device)[..., None]
        mels = self._log_mels(spectra, mask).to(dtype) * mask
        mels, lengths = augment("features", mels, lengths)
        return self._with_masks(mels, lengths, augment)

    def _with_masks(self, mels: Tensor, lengths: Tensor, augment: Augment) -> tuple[Tensor, ...]:
        if not self.training:
            return mels, lengths
        kept = mels.new_ones(len(mels), (mels.shape[1] + 1) // 2, self.layout["hidden_size"])
        kept, _ = augment("encoder", kept, (lengths + 1) // 2)
        return mels, lengths, kept[:, :: self.mask_samples // _MASK_SAMPLES]

    def _lower(self, mels: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self._subsample(mels, lengths)
        mask = non_padding_mask(lengths, x.shape[1], x.device)
        return self._through(self.layers[: self._first_trained], x, mask), lengths

    def _alone(self, mels: Tensor) -> Tensor:
        """For one utterance, so its result is the same whenever it is computed."""
        x, lengths = self._lower(mels[None], torch.tensor([len(mels)]))
        return x[0, : lengths[0]]

    def _piece(self, mels: Tensor, lengths: Tensor, kept: Tensor | None) -> Tensor:
        if not (self.states_folder and mels.is_cpu):
            x, lengths = self._lower(mels, lengths)
        else:
            precision = "mixed" if torch.is_autocast_enabled("cpu") else "float32"
            folder = self.states_folder / f"{self._frozen_digest}-{precision}"
            utterances = [
                states.remembered(folder, utterance[:length], self._alone)
                for utterance, length in zip(mels, lengths, strict=True)
            ]
            x = pad_sequence(utterances, batch_first=True).float()
            lengths = torch.tensor([len(each) for each in utterances])
            frames = -(-mels.shape[1] * HOP_SAMPLES // self.mask_samples)
            x = F.pad(x, (0, 0, 0, frames - x.shape[1]))
        mask = non_padding_mask(lengths, x.shape[1], x.device)
        x = x if kept is None else x * kept
        return self._through(self.layers[self._first_trained :], x, mask)

    def _pieces_as_batch(self, mels: Tensor, lengths: Tensor) -> Tensor:
        """For one utterance. A traced graph cannot loop over however many pieces it has."""
        size, frames = self.piece_frames, mels.shape[1]
        starts = torch.arange((frames + size - 1) // size) * size
        places = starts[:, None] + torch.arange(torch.sym_min(frames, size))
        pieces = torch.where((places < frames)[..., None], mels[0, places.clamp(max=frames - 1)], 0)
        x = self._piece(pieces, (lengths - starts).clamp(1, size), None)
        merged = self.mask_samples // HOP_SAMPLES
        return x.flatten(0, 1)[torch.arange((frames + merged - 1) // merged)][None]

    def published_states(self, mels: Tensor, lengths: Tensor, kept: Tensor | None = None) -> Tensor:
        """(B, T', D) from the last published layer. `kept` masks the first that trains."""
        pieces, size = [], self.piece_frames
        if torch.compiler.is_exporting():
            return self._pieces_as_batch(mels, lengths)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.frozen):
            for number, piece in enumerate(mels.split(size, 1)):
                share = None
                if kept is not None:
                    share = kept.split(size * HOP_SAMPLES // self.mask_samples, 1)[number]
                pieces.append(self._piece(piece, (lengths - number * size).clamp(1, size), share))
        x = torch.cat(pieces, 1)
        if self.frozen:  # DDP waits for a gradient of every weight that trains, so give it zeros
            x = x + 0 * sum(each.flatten()[0] for each in self.pretrained_weights())
        return x


def freeze(module: nn.Module) -> None:
    """It no longer learns, and so needs no dropout."""
    module.requires_grad_(False)
    for part in module.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.0
