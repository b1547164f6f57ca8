"""What checkpoints of earlier releases need: their features and their normalisation.

`--mel-norm utterance`, which format 1 has, is the textbook's normalisation of features. A long
pause or an offset throws it off. A checkpoint keeps the text normalisation of its time, and so do
the runs that resume it.
"""

import unicodedata
from collections.abc import Iterable

from torch import Tensor

from model import MELS, Augment, Encoder, mel_filters, no_augment, non_padding_mask, spectrogram
from text import Normalizer


def log_mels(power: Tensor, frame_lengths: Tensor) -> Tensor:
    """The log of the power in each mel band (B, T, 80), normalised over each utterance."""
    mask = non_padding_mask(frame_lengths, power.shape[1], power.device)[..., None]  # (B, T, 1)
    mels = (power @ mel_filters(power.device)) * mask
    peak = mels.amax((1, 2), keepdim=True)
    # The log needs a floor. One relative to the peak makes the recording's loudness irrelevant.
    logs = (mels + 1e-8 * peak + 1e-20).log()

    # Frames of pure zeros, or nearly, as editing leaves them, must not count in the statistics.
    counted = mask & (mels.amax(2, keepdim=True) >= 1e-7 * peak)
    count = counted.sum(1, keepdim=True)
    # A microphone multiplies each band by a constant. In logs, taking out the mean undoes that.
    band_means = (logs * counted).sum(1, keepdim=True) / count
    centred = (logs - band_means) * mask
    # One variance for all bands: one for each would blow up the empty bands of telephone audio.
    variance = (centred * counted).square().sum((1, 2), keepdim=True) / (count * MELS)
    return centred * (variance + 1e-2).rsqrt()


class UtteranceEncoder(Encoder):
    @staticmethod
    def features(
        waves: Tensor, sample_lengths: Tensor, augment: Augment = no_augment
    ) -> tuple[Tensor, Tensor]:
        waves, sample_lengths = augment("signal", waves, sample_lengths)
        power, frame_lengths = augment("spectrogram", *spectrogram(waves, sample_lengths))
        return augment("features", log_mels(power, frame_lengths), frame_lengths)


class _Second(Normalizer):
    """It split numbers at their signs, and told a letter's forms apart."""

    def one_form(self, text: str) -> str:
        return text

    def unpunctuated(self, text: str) -> str:
        return self.gapped(text)


class _First(_Second):
    """It also took tags for words, and knew no look-alikes of the apostrophe or the hyphen."""

    def is_tag(self, bracketed: str) -> bool:
        return False

    def alphabet(self, characters: Iterable[str]) -> set[str]:
        return {new for old in characters for new in self.within_word(old)} - {" "}

    def marked(self, text: str) -> str:
        text = unicodedata.normalize("NFC", self.ruled(text)).replace("İ", "i")
        return unicodedata.normalize("NFC", text.lower())


NORMALIZERS = {1: _First, 2: _Second, 3: Normalizer}
