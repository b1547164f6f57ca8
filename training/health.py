"""The run watches itself. Each warning names a remedy and comes once. A healthy run gets none."""

import math
import statistics
from dataclasses import dataclass, field

from config import Settings, flag, plateau_steps
from console import say, warn
from training.meter import Timing

_FEW_UPDATES = 300
_BUSY_SECONDS = 60  # of audio for one GPU in an update; with less, launching kernels takes the time
_MOST_FILLER = 0.1
_WINDOW_SECONDS = 30  # speeds are judged over this long, so that one hiccup is no warning


def check_plan(
    settings: Settings, updates: int, filler_share: float, even_batch: int, gpus: int
) -> None:
    """Before step 1. `even_batch` is a --batch-seconds with little filler, and 0 if none has."""
    batch_seconds = settings.batch_seconds
    if settings.warmup_steps > updates / 2:
        warn(
            f"the warm-up takes {settings.warmup_steps:,} of the run's {updates:,} updates, so the "
            f"rate stays low for most or all of it. Use --warmup-steps {updates // 10}, or train "
            "longer."
        )
    if settings.freeze_steps >= updates:
        warn(
            "the run ends before --freeze-steps, so only the head will learn. Lower it if need be."
        )
    if updates < _FEW_UPDATES and not (settings.init or settings.pretrained):
        warn(
            f"{updates:,} updates are too few for a model to learn from nothing. Raise --epochs or "
            "--max-steps, or lower --batch-seconds."
        )
    if filler_share > _MOST_FILLER:
        remedy = (
            f"Try --batch-seconds {even_batch}." if even_batch else "Use fewer ranks, or more data."
        )
        warn(f"{filler_share:.0%} of the rows computed are filler, which teaches nothing. {remedy}")
    if gpus > 1 and batch_seconds / gpus < _BUSY_SECONDS:
        warn(
            f"each GPU gets {batch_seconds / gpus:.0f} s of an update, too little to keep it busy. "
            f"Use fewer GPUs, or --batch-seconds {2 * _BUSY_SECONDS * gpus} if the corpus is large."
        )


@dataclass
class Health:
    settings: Settings
    workers: int
    non_finite_streak: int = 0  # of updates skipped for non-finite gradients
    _said: set[str] = field(default_factory=set)
    _losses: list[float] = field(default_factory=list)  # in training, up to each validation
    _window: list[Timing] = field(default_factory=list)
    _speeds: list[float] = field(default_factory=list)

    def _once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            warn(message)

    def stepped(self, step: int, loss: float, grad_norm: float, scale_can_fall: bool) -> None:
        if math.isfinite(grad_norm):
            self.non_finite_streak = 0
        elif not (scale_can_fall and math.isfinite(loss)):  # else float16 is only finding its scale
            self.non_finite_streak += 1
            self._once(
                "non-finite",
                f"the gradient of step {step:,} was not finite, so all ranks skipped that update. "
                "A few do no harm. If they go on, lower --lr or raise --precision.",
            )

    def timed(self, timing: Timing) -> None:
        self._window.append(timing)
        totals = Timing._make(sum(column) for column in zip(*self._window, strict=True))
        seconds, audio_seconds, waits, works, in_codec = totals
        if seconds < _WINDOW_SECONDS:
            return
        self._window.clear()
        self._speeds.append(audio_seconds / seconds)
        if len(self._speeds) == 1:  # workers were starting, and the compiler was at work
            return
        if (share := waits.max() / seconds) > 0.3:
            # Reading took this long in all, and must fit into the time that the steps alone take.
            reading = seconds * self.workers or waits.max()
            needed = max(self.workers + 1, math.ceil(reading / max(seconds - waits.max(), 1e-3)))
            cause, other = "", "a faster disk, or shards from `prepare.py shard`"
            if in_codec > reading / 2:
                cause, other = ", held back by the `codec` augmentation", "a lower p for `codec`"
            self._once(
                "data",
                f"{share:.0%} of the time goes in waiting for data{cause}. It needs about "
                f"--workers {needed}, with cores for them, or {other}.",
            )
        slowest, usual = int(works.argmax()), statistics.median_low(works)
        if works[slowest] > 1.5 * usual and works[slowest] - usual > 0.1 * seconds:
            self._once(
                "rank",
                f"rank {slowest} takes {works[slowest] / usual:.1f} times as long as the others, "
                "which wait for it. See whether its device is shared or too hot, or leave it out.",
            )
        if len(self._speeds) > 5 and max(self._speeds[-3:]) < 0.6 * min(self._speeds[1:3]):
            self._once(
                "slower",
                f"throughput has fallen from {self._speeds[1]:,.0f} to {self._speeds[-1]:,.0f} s "
                "of audio a second. Look for other jobs, swapping or heat. Stopping and resuming "
                "loses nothing.",
            )

    def validated(
        self, step: int, loss: float, error: float, said_share: float, last: bool
    ) -> None:
        """`loss` is training's since the last validation. `said_share` is output over reference."""
        self._losses.append(loss)
        if step < plateau_steps(self.settings) and (self.settings.pretrained or not last):
            if last and said_share < 0.05:
                say("the run ended on fine-tuning's opening plateau. Extend it: raise its length.")
            return
        is_tuned = self.settings.pretrained and self.settings.train_layers != 0
        name = "encoder_lr" if is_tuned else "lr"
        lower = f"{flag(name)} {getattr(self.settings, name) / 10:.2g}"
        causes = f"The likely cause is too high a rate: try {lower}."
        if step < _FEW_UPDATES:
            causes = f"The run may just be too short. If a longer one is no better, try {lower}."
        if said_share < 0.05:
            self._once("blank", f"the output is still all blank after {step:,} updates. {causes}")
        elif error > 0.8 and len(self._losses) > 3 and loss > 0.98 * self._losses[-4]:
            self._once(
                "stalled",
                f"the loss has stopped falling, at an error rate of {error:.0%}. {causes} If that "
                "does not help, see that the transcripts belong to their audio, and try --augment "
                "none.",
            )
