"""The time that our defaults take to reach the WER of a SpeechBrain Conformer-CTC of our size.

    python bench/time_to_wer.py MANIFEST [--minutes 10] [--peer RATE,WARMUP ...] [--plot FILE.png]

Both train on the same utterances and are scored greedily on the same held-out speakers. The clocks
stop for validation. The peer is built from SpeechBrain's own parts as its LibriSpeech CTC recipe
has them, and gets one full run for each rate and warm-up, of which the best counts. It is spared
its `Brain` class and the reading of files, has bfloat16 if we do, and as much audio in a step. We
then get a tenth of its minutes, or failing that a fifth, a half and all, each a run of its own.
"""

import argparse
import copy
import itertools
import random
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import jiwer
import peers
import torch
from common import machine, table
from matplotlib.figure import Figure
from speechbrain.augment.augmenter import Augmenter
from speechbrain.augment.time_domain import DropChunk, DropFreq, SpeedPerturb
from speechbrain.lobes.features import Fbank
from speechbrain.nnet.schedulers import LinearNoamScheduler
from speechbrain.processing.features import InputNormalization
from speechbrain.utils.checkpoints import average_state_dicts
from torch.nn.utils.rnn import pad_sequence

import audio
import train
from config import Settings
from console import say
from data import BucketSampler
from decode import greedy
from harness import scoring, summary
from harness.hold_out import Corpus
from harness.progress import Progress
from harness.run import Run
from harness.scoring import total
from model import Model
from text import Normalizer, train_tokenizer

VALIDATIONS = 10
STAGES = range(1, VALIDATIONS + 1)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Curve = list[tuple[float, float]]  # minutes and WER


def ours(manifest: str, minutes: float) -> tuple[Curve, Settings, Corpus]:
    """`train.py` as it is, but for a schedule that follows the clock in place of the epochs."""
    curve: Curve = []
    train_step, record_step, evaluate = train.train_step, Run.record_step, scoring.evaluate
    trained, mark = 0.0, None

    def started(*arguments):
        nonlocal mark
        mark = mark or time.perf_counter()
        return train_step(*arguments)

    def timed_step(run, state, *rest):
        nonlocal trained, mark
        trained, mark = trained + time.perf_counter() - mark, time.perf_counter()
        state.progress.validation_due = trained / 60 / minutes * VALIDATIONS >= len(curve) + 1
        record_step(run, state, *rest)

    clocks = {0.0: 0.0}

    def timed_clock(sampler, epochs_done):
        """An epoch keeps the clock with which it was planned. One yet to train has not begun."""
        now = min(trained / 60 / minutes, 1)
        return clocks.setdefault(epochs_done, now) if trained else 0.0

    def timed_evaluate(*arguments):
        nonlocal mark
        results, mark = evaluate(*arguments), None
        curve.append((trained / 60, total(results).wer))
        return results

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Progress, "fraction_done", lambda *_: trained / 60 / minutes),
        patch.object(BucketSampler, "clock", timed_clock),
        patch.object(train, "train_step", started),
        patch.object(Run, "record_step", timed_step),
        patch.object(scoring, "evaluate", timed_evaluate),
        patch.object(summary, "print_summary", wraps=summary.print_summary) as print_summary,
    ):
        train.main(["--train", manifest, "--out", folder])
    run, state, _ = print_summary.call_args.args
    return curve, state.settings, run.corpus


def batches(selection, tokenizer, most_seconds: float) -> list[tuple]:
    """Utterances of like length, in batches that stay fixed, as the recipe's sampler makes them."""
    groups: list[list] = [[]]
    for row in sorted(selection, key=lambda row: row.duration):
        if groups[-1] and (len(groups[-1]) + 1) * row.duration > most_seconds:
            groups.append([])
        groups[-1].append(row)
    made = []
    for rows in groups:
        waves = [audio.read(row.clip) for row in rows]
        tokens = [torch.tensor(tokenizer.encode(row.text), dtype=torch.long) for row in rows]
        shares = torch.tensor([len(wave) for wave in waves]) / max(map(len, waves))
        counts = torch.tensor([len(each) for each in tokens])
        texts = [tokenizer.normalize(row.text) for row in rows]
        made.append((pad_sequence(waves, True), shares, pad_sequence(tokens, True), counts, texts))
    return made


class Peer:
    def __init__(self, settings: Settings, corpus: Corpus) -> None:
        self.config = settings
        texts = [row.text for row in corpus.train.sample(50_000)]
        self.tokenizer = train_tokenizer(
            texts, corpus.train.index.characters, "char", 0, Normalizer()
        )
        # The recipe joins each batch with an augmented copy of itself.
        self.train = batches(corpus.train, self.tokenizer, self.config.batch_seconds / 2)
        self.valid = batches(corpus.valid, self.tokenizer, 60)
        self.fbank = Fbank(n_fft=512, n_mels=80).to(DEVICE)
        self.augmenter = Augmenter(
            concat_original=True,
            min_augmentations=3,
            max_augmentations=3,
            augmentations=[
                SpeedPerturb(audio.SAMPLE_RATE, [95, 100, 105]),
                DropFreq(0, 1, 1, 3, 0.05),
                DropChunk(1000, 2000, 1, 5),
            ],
        )

    def inputs(self, waves: torch.Tensor, shares: torch.Tensor, epoch: int) -> tuple:
        features = self.normalise(self.fbank(waves.to(DEVICE)), shares.to(DEVICE), epoch=epoch)
        return features, (shares.cpu() * features.shape[1]).round().long()

    @torch.no_grad()
    def wer(self, model: Model) -> float:
        model.eval(), self.normalise.eval()
        said, output = [], []
        for waves, shares, _, _, texts in self.valid:
            states, lengths = model.encoder(*self.inputs(waves, shares, 0))
            output += map(self.tokenizer.decode, greedy(model.head(states[0]), lengths))
            said += texts
        model.train(), self.normalise.train()
        return jiwer.wer(said, output)

    def run(self, rate: float, warmup: int, minutes: float) -> Curve:
        random.seed(0), torch.manual_seed(0)
        size = self.config.layers, self.config.width, 4, 0.1
        encoder = peers.SpeechBrain("RelPosMHAXL", *size)
        model = peers.on_features(encoder, len(self.tokenizer)).to(DEVICE)
        self.normalise = InputNormalization(norm_type="global", update_until_epoch=4)
        optimizer = torch.optim.AdamW(model.parameters(), 0, (0.9, 0.98), 1e-9, 5e-4, fused=True)
        schedule = LinearNoamScheduler(rate, warmup, round(4.8 * warmup))  # the recipe's ratio
        shuffled = (
            (epoch, batch)
            for epoch in itertools.count(1)
            for batch in random.sample(self.train, len(self.train))
        )
        curve: Curve = []
        kept, trained = [], 0.0
        while len(curve) < VALIDATIONS:
            began = time.perf_counter()
            epoch, (waves, shares, tokens, counts, _) = next(shuffled)
            inputs = self.inputs(*self.augmenter(waves.to(DEVICE), shares.to(DEVICE)), epoch)
            with torch.autocast(DEVICE.type, torch.bfloat16, self.config.precision == "bf16"):
                _, losses = model(*inputs, tokens.repeat(2, 1).to(DEVICE), counts.repeat(2))
            losses["ctc"].mean().backward()
            schedule(optimizer)
            if torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0).isfinite():
                optimizer.step()
            optimizer.zero_grad()
            trained += time.perf_counter() - began
            if trained / 60 / minutes * VALIDATIONS >= len(curve) + 1:
                curve.append((trained / 60, self.wer(model)))
                say(f"peer: step {schedule.n_steps}, epoch {epoch}, WER {curve[-1][1]:.1%}")
                kept.append((curve[-1][1], copy.deepcopy(model.state_dict())))
        # The recipe ends by averaging its best checkpoints. The peer gets that only if it helps.
        best = sorted(kept, key=lambda each: each[0])[:3]
        model.load_state_dict(average_state_dicts([weights for _, weights in best]))
        curve[-1] = trained / 60, min(self.wer(model), best[0][0])
        return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument(
        "--peer", nargs="+", default=["1e-3,200", "1e-3,800", "3e-3,200", "3e-3,800"]
    )
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    curve, settings, corpus = ours(args.manifest, args.minutes / 10)
    curves, peer = {}, Peer(settings, corpus)
    for setting in args.peer:
        rate, warmup = setting.split(",")
        name = f"SpeechBrain, rate {float(rate):g}, warm-up {warmup}"
        curves[name] = peer.run(float(rate), int(warmup), args.minutes)
    goal = min(curve[-1][1] for curve in curves.values())
    curves["plainasr, in 1/10 of the time"] = curve
    for parts in 5, 2, 1:
        if curve[-1][1] > goal:
            curve, _, _ = ours(args.manifest, args.minutes / parts)
            curves[f"plainasr, in 1/{parts} of the time"] = curve

    print(f"{settings.precision}, {torch.get_num_threads()} threads; {machine()}")
    table(
        ["WER in %, after this share of", "Minutes", *(f"{n / VALIDATIONS:g}" for n in STAGES)],
        (
            [name, f"{curve[-1][0]:.1f}", *(f"{100 * wer:.1f}" for _, wer in curve)]
            for name, curve in curves.items()
        ),
    )
    if args.plot:
        axes = Figure(figsize=(7, 4), layout="constrained").subplots()
        for name, curve in curves.items():
            axes.plot(*zip(*((at, 100 * wer) for at, wer in curve), strict=True), ".-", label=name)
        axes.set(xlabel="minutes of training", ylabel="WER on held-out speakers, %", ylim=(0, 102))
        axes.legend()
        axes.figure.savefig(args.plot)


if __name__ == "__main__":
    main()
