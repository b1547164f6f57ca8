"""The demo's corpus: synthetic speech from a small formant synthesiser, made with no network.

A buzz stands for the vocal cords and a hiss for the breath. Each 10 ms of both is shaped by the
resonances (formants) of the sound being spoken. It shows that training works, and nothing about
accuracy on people. Try: python train.py
"""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

import console
import manifest
import outputs
from model import FRAME_RATE, HOP_SAMPLES, SAMPLE_RATE

_FFT_SAMPLES = 2 * HOP_SAMPLES
_UTTERANCES_A_VOICE = 10


class _Sound(NamedTuple):
    f1: float  # the three formants, in Hz
    f2: float
    f3: float
    buzz: float = 1.0
    hiss: float = 0.0
    hiss_hz: float = 4000
    seconds: float = 0.12


_SOUNDS = {
    "i": _Sound(280, 2250, 2950),
    "I": _Sound(400, 1950, 2550),
    "e": _Sound(540, 1820, 2480),
    "a": _Sound(730, 1120, 2450),
    "A": _Sound(630, 1220, 2400),
    "o": _Sound(540, 860, 2410),
    "u": _Sound(310, 880, 2240),
    "w": _Sound(300, 620, 2200, buzz=0.6, seconds=0.07),
    "y": _Sound(260, 2100, 3020, buzz=0.6, seconds=0.07),
    "r": _Sound(330, 1060, 1400, buzz=0.7, seconds=0.08),
    "l": _Sound(340, 1050, 2880, buzz=0.6, seconds=0.08),
    "n": _Sound(250, 1500, 2600, buzz=0.3, seconds=0.09),
    "s": _Sound(320, 1400, 2550, buzz=0, hiss=0.5, hiss_hz=6000),
    "z": _Sound(250, 1400, 2550, buzz=0.3, hiss=0.3, hiss_hz=5800, seconds=0.09),
    "f": _Sound(340, 1100, 2100, buzz=0, hiss=0.15, hiss_hz=2500),
    "v": _Sound(230, 1100, 2100, buzz=0.3, hiss=0.1, hiss_hz=2500, seconds=0.07),
    "T": _Sound(320, 1300, 2550, buzz=0, hiss=0.15, hiss_hz=4800),
    "p": _Sound(400, 1000, 2150, buzz=0, hiss=0.4, hiss_hz=900, seconds=0.04),
    "t": _Sound(400, 1650, 2600, buzz=0, hiss=0.5, hiss_hz=4200, seconds=0.05),
    "k": _Sound(300, 1950, 2700, buzz=0, hiss=0.5, hiss_hz=2000, seconds=0.05),
    "d": _Sound(220, 1650, 2600, buzz=0.4, hiss=0.3, hiss_hz=3800, seconds=0.04),
    "g": _Sound(220, 1950, 2700, buzz=0.4, hiss=0.3, hiss_hz=1900, seconds=0.04),
    "_": _Sound(400, 1400, 2500, buzz=0, seconds=0.06),  # a closed mouth
}
_WORDS = {
    "zero": "zIrou", "one": "wAn", "two": "_tuu", "three": "Trii", "four": "foor",
    "five": "faIv", "six": "sI_ks", "seven": "sevAn", "eight": "eI_t", "nine": "naIn",
    "yes": "yes", "no": "nou", "go": "_gou", "stop": "s_ta_p", "left": "lef_t",
    "right": "raI_t", "up": "A_p", "down": "_daun", "red": "re_d", "green": "_griin",
}  # fmt: skip


class _Voice(NamedTuple):
    pitch_hz: float
    formant_scale: float  # a shorter throat has higher formants
    speed: float


def _tracks(words: list[str], voice: _Voice, rng: np.random.Generator) -> np.ndarray:
    """(6, T): the settings of each frame, gliding from one sound to the next."""
    spelling = "_" + "".join(_WORDS[word] + "_" * rng.integers(1, 3) for word in words)
    sounds = np.array([_SOUNDS[letter] for letter in spelling])
    sounds[:, :3] *= rng.normal(1, 0.025, (len(sounds), 3))
    sounds[:, [0, 1, 2, 5]] *= voice.formant_scale
    frames = sounds[:, 6] * FRAME_RATE / voice.speed * rng.uniform(0.8, 1.2, len(sounds))
    steps = np.repeat(sounds[:, :6], np.rint(frames).astype(int), axis=0)
    return np.stack([np.convolve(track, [0.2, 0.3, 0.3, 0.2], "valid") for track in steps.T])


def _shaped(source: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Filter the source by (T, F) gains, one utterance for each frame."""
    frames = sliding_window_view(np.pad(source, HOP_SAMPLES), _FFT_SAMPLES)[::HOP_SAMPLES]
    frames = np.fft.irfft(np.fft.rfft(frames * np.hanning(_FFT_SAMPLES)) * gains)
    return (frames[:-1, HOP_SAMPLES:] + frames[1:, :HOP_SAMPLES]).flatten()  # overlap and add


def _speak(words: list[str], voice: _Voice, rng: np.random.Generator) -> np.ndarray:
    f1, f2, f3, buzz, hiss, hiss_hz = _tracks(words, voice, rng)[..., None]  # each (T, 1)
    hz = np.fft.rfftfreq(_FFT_SAMPLES, 1 / SAMPLE_RATE)
    samples = (len(f1) - 1) * HOP_SAMPLES

    def resonance(centre: np.ndarray, width: float) -> np.ndarray:
        return 1 / (1 + ((hz - centre) / width) ** 2)

    pitch = voice.pitch_hz * np.linspace(rng.uniform(1, 1.2), rng.uniform(0.8, 1), samples)
    pulses = np.diff(np.floor(np.cumsum(pitch / SAMPLE_RATE)), prepend=0)
    throat = resonance(f1, 70) + 0.6 * resonance(f2, 90) + 0.3 * resonance(f3, 130)
    wave = _shaped(30 * pulses, buzz * throat)
    wave += _shaped(rng.standard_normal(samples), hiss * resonance(hiss_hz, 700))
    noise_level = wave.std() * 10 ** (-rng.uniform(15, 35) / 20)
    wave += noise_level * rng.standard_normal(samples)
    return wave * rng.uniform(0.2, 0.9) / np.abs(wave).max()


def _write(path: Path, wave: np.ndarray) -> None:
    encoded = io.BytesIO()
    soundfile.write(encoded, wave, SAMPLE_RATE, format="WAV")
    if path.exists() and path.read_bytes() != encoded.getvalue():
        outputs.check([path], overwrite=False)
    with console.filling(path):
        path.write_bytes(encoded.getvalue())


def make_corpus(folder: Path, train_rows: int = 800, valid_rows: int = 100) -> tuple[Path, Path]:
    """Write the audio and two manifests, which share no voice and no sentence."""
    rng = np.random.default_rng(0)
    spoken: set[str] = set()
    for split in "train", "valid":
        (folder / split).mkdir(parents=True, exist_ok=True)
        outputs.check([folder / f"{split}.jsonl"], overwrite=False)
    for split, count in ("train", train_rows), ("valid", valid_rows):
        rows = []
        for number in range(count):
            if number % _UTTERANCES_A_VOICE == 0:
                voice = _Voice(rng.uniform(85, 240), rng.uniform(0.9, 1.17), rng.uniform(0.85, 1.2))
            text = ""
            while not text or text in spoken:
                text = " ".join(rng.choice(list(_WORDS), rng.integers(2, 6)))
            spoken.add(text)
            wave, name = _speak(text.split(), voice, rng), f"{split}/{number:04}.wav"
            _write(folder / name, wave)
            speaker = f"{split}-voice-{number // _UTTERANCES_A_VOICE}"
            row = {"audio_filepath": name, "duration": len(wave) / SAMPLE_RATE, "text": text}
            rows.append(row | {"speaker": speaker})
        manifest.write(folder / f"{split}.jsonl", rows)
    return folder / "train.jsonl", folder / "valid.jsonl"
