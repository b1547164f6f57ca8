"""`--mel-norm utterance`, which checkpoints of format 1 have.

It is the textbook's normalisation, which a long pause or an offset throws off.
"""

from torch import Tensor

from model import MELS, Augment, Encoder, mel_filters, real_mask, spectrogram, unaugmented


def log_mels(power: Tensor, frame_lengths: Tensor) -> Tensor:
    """The log of the power in each mel band (B, T, 80), normalised over each utterance."""
    mask = real_mask(frame_lengths, power.shape[1], power.device)[..., None]  # (B, T, 1)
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
        waves: Tensor, sample_lengths: Tensor, augment: Augment = unaugmented
    ) -> tuple[Tensor, Tensor]:
        waves, sample_lengths = augment("signal", waves, sample_lengths)
        power, frame_lengths = augment("spectrogram", *spectrogram(waves, sample_lengths))
        return augment("features", log_mels(power, frame_lengths), frame_lengths)
