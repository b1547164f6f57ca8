"""A model's WER when the same speech comes through another room, line or microphone.

    python bench/robustness.py RUN MANIFEST [--rows 200] [--against RUN ...]
        [--sounds FILE ...] [--music FILE ...] [--only WORD ...]

Every change is made to the waveform, and none by the code that augments in training. The utterances
of recorded noise and measured rooms need `noise/` and `rir/` in the folder PLAINASR_DATA.
"""

import argparse
import io
import os
from pathlib import Path

import soundfile
import torch
import torch.nn.functional as F
import torchaudio.functional as filters
from common import machine, sample, table

import audio
import decode
from audio import SAMPLE_RATE
from harness.loading import load


def with_noise(x, noise, snr):
    return x + noise * x.std() / noise.std() * 10 ** (-snr / 20)


def in_room_tone(x):
    tone = x[: SAMPLE_RATE // 10].repeat(30)
    return torch.cat([tone, x, tone])


def at_8_khz(x):
    return filters.resample(filters.resample(x, SAMPLE_RATE, 8000), 8000, SAMPLE_RATE)


def by_telephone(x):
    x = filters.resample(x / x.abs().max() / 2, SAMPLE_RATE, 8000)
    x = filters.lowpass_biquad(filters.highpass_biquad(x, 8000, 300), 8000, 3400)
    x = filters.mu_law_decoding(filters.mu_law_encoding(x, 256), 256)
    return filters.resample(x, 8000, SAMPLE_RATE)


def by_opus(x):
    file = io.BytesIO()
    soundfile.write(file, x.numpy(), SAMPLE_RATE, "OPUS", format="OGG", compression_level=0.976)
    file.seek(0)
    return torch.from_numpy(soundfile.read(file, dtype="float32")[0])


def humming(x):
    angles = 2 * torch.pi * 50 * torch.arange(len(x)) / SAMPLE_RATE
    return with_noise(x, sum((angles * n).sin() / n for n in (1, 2, 3, 5)), 10)


def with_sound(sound, before=True):
    """At the speech's own peak. `sound` is given the times, in seconds."""

    def change(x):
        made = sound(torch.arange(int(0.3 * SAMPLE_RATE)) / SAMPLE_RATE)
        made = made * x.abs().max() / made.abs().max()
        return torch.cat([made, x] if before else [x, made])

    return change


def sines(times, *hertz):
    return sum(torch.sin(2 * torch.pi * each * times) for each in hertz)


CHANGES = {
    "Clean": lambda x: x,
    "2 s of zeros on each side, and an offset of 0.001": lambda x: F.pad(x, (32000, 32000)) + 1e-3,
    "Its first 0.1 s, repeated for 3 s on each side": in_room_tone,
    "Through 8 kHz": at_8_khz,
    "White noise at 20 dB": lambda x: with_noise(x, torch.randn_like(x), 20),
    "White noise at 10 dB": lambda x: with_noise(x, torch.randn_like(x), 10),
    "A telephone: 300 to 3,400 Hz, in mu-law": by_telephone,
    "Mains hum at 10 dB": humming,
    "Clipped at a fifth of its peak": lambda x: x.clamp(-x.abs().max() / 5, x.abs().max() / 5),
    "Fading by 20 dB from its start to its end": lambda x: x * torch.logspace(0, -1, len(x)),
    "Opus at 12 kbit/s": by_opus,
    "A beep of 1 kHz before it": with_sound(lambda t: sines(t, 1000)),
    "A knock after it": with_sound(lambda t: sines(t, 130, 310, 740) * torch.exp(-30 * t), False),
    "A chirp before it": with_sound(lambda t: sines(t, 500 + 4000 * t)),
    "A buzzer before it": with_sound(lambda t: sines(t, 400).sign()),
    # Training has nothing like the next three: unrelated tones, a wavering pitch, a run of clicks.
    "A telephone's key before it": with_sound(lambda t: sines(t, 770, 1336)),
    "A warble before it": with_sound(lambda t: sines(t + sines(t, 12) / 400, 1500)),
    "A rattle after it": with_sound(lambda t: torch.randn_like(t) * (t % 0.06 < 0.01), False),
}


def loudest_part(path):
    wave, samples = F.pad(audio.read(path), (0, SAMPLE_RATE)), int(0.3 * SAMPLE_RATE)
    spans = wave.unfold(0, samples, 160)
    return spans[spans.square().sum(1).argmax()]


def recorded_changes(sounds):
    def one_of(name):
        paths = sorted(Path(os.environ.get("PLAINASR_DATA", ""), name).glob("*.wav"))
        sounds = [soundfile.read(path, dtype="float32", always_2d=True) for path in paths]
        waves = [filters.resample(torch.tensor(x[:, 0]), rate, SAMPLE_RATE) for x, rate in sounds]
        return waves and (lambda: waves[torch.randint(len(waves), ())])

    def noisy(x):
        recording = noise()
        return with_noise(x, recording.repeat(len(x) // len(recording) + 1)[: len(x)], 15)

    noise, response = one_of("noise"), one_of("rir")
    if noise:
        yield "Recorded noise at 15 dB", noisy
    if response:
        yield "A measured room", lambda x: filters.fftconvolve(x, response()[: SAMPLE_RATE // 2])
    if parts := list(map(loudest_part, sounds)):
        for side in "before", "after":
            change = with_sound(lambda _: parts[torch.randint(len(parts), ())], side == "before")
            yield f"One of {len(parts)} recorded sounds {side} it", change


def wer(recogniser, waves, texts):
    output = (recogniser.model.infer(wave[None], torch.tensor([len(wave)])) for wave in waves)
    said = [next(recogniser.search(each))[0].text for each in output]
    return decode.count_errors(list(map(recogniser.tokenizer.normalize, texts)), said).wer


def words_without_speech(models, paths):
    for path in paths:
        minute = audio.read(path)[: 60 * SAMPLE_RATE].numpy()
        yield path.name, *(len(each(minute, SAMPLE_RATE).text.split()) for each in models)


def lines(models, rows, sounds, only):
    clean, texts = [audio.read(row.clip) for row in rows], [row.text for row in rows]
    for name, change in [*CHANGES.items(), *recorded_changes(sounds)]:
        if only and not any(word in name for word in only):
            continue
        torch.manual_seed(0)
        waves = list(map(change, clean))
        yield name, *(f"{100 * wer(each, waves, texts):.1f}" for each in models)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--against", nargs="+", default=[], help="more models, a column each")
    about = "files with no speech, in whose first minute the words are counted"
    parser.add_argument("--music", nargs="+", type=Path, default=[], help=about)
    about = "short sounds, whose loudest 0.3 s goes beside the speech"
    parser.add_argument("--sounds", nargs="+", type=Path, default=[], help=about)
    parser.add_argument("--only", nargs="+", help="the changes whose names have one of these")
    args = parser.parse_args()
    print(f"Greedy WER in %; {machine()}")
    runs = [args.run, *args.against]
    models = [load(run, device="cpu") for run in runs]
    if args.rows:
        rows = sample(args.manifest, args.rows)
        recognisers = [each.recogniser for each in models]
        table(["Speech", *runs], lines(recognisers, rows, args.sounds, args.only))
    if args.music:
        table(["Words in", *runs], words_without_speech(models, args.music))
