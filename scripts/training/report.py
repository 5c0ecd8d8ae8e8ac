"""What the trainer prints and records. Every host has the same figures, so only the first one speaks."""

import json
import math
import time
from collections.abc import Mapping

import jax

from training.losses import Tally


def say(message: str) -> None:
    if jax.process_index() == 0:
        print(message, flush=True)


def summarize(tallies: Mapping[str, Tally]) -> dict[str, float]:
    """The total `loss`, then each head's mean loss, accuracy and count of targets, and any bits per byte."""
    figures = {"loss": 0.0}
    for head, (loss, correct, weight, size) in tallies.items():
        divisor = float(weight) or 1
        figures["loss"] += float(loss) / divisor
        figures[f"{head}_loss"] = float(loss) / divisor
        figures[f"{head}_accuracy"] = float(correct) / divisor
        figures[f"{head}_count"] = float(weight)
        if size:
            figures["bits_per_byte"] = float(loss) / (float(size) * math.log(2))
    return figures


class Report:
    def __init__(self, log_every: int, metrics_file: str | None) -> None:
        self._log_every, self._metrics_file = log_every, metrics_file
        self._losses: list[float] = []
        self._shape: tuple[int, ...] | None = None
        self._waited = self._computed = 0.0
        self._started = time.perf_counter()

    def train(
        self, step: int, shape: tuple[int, ...], tallies: Mapping[str, Tally], waited: float, computed: float
    ) -> None:
        """Records a step, with the seconds that it spent waiting for its batch and then computing."""
        figures, shape_before, self._shape = summarize(tallies), self._shape, shape
        self._losses = [*self._losses[:1], figures["loss"]]
        self._record({"split": "train", "step": step, **figures, "waited": waited, "computed": computed})
        if shape != shape_before:  # Such a step compiles, which would flatter the loader.
            say(f"{_line('step', step, figures)}  batches of {' x '.join(map(str, shape))}")
            return
        self._waited, self._computed = self._waited + waited, self._computed + computed
        if step % self._log_every == 0:
            say(f"{_line('step', step, figures)}  waiting for data {self._share_waited:.1%}")

    def evaluation(self, step: int, sources: Mapping[str, Mapping[str, Tally]]) -> None:
        tallies = jax.tree.map(lambda *sums: sum(sums), *sources.values())
        figures = summarize(tallies)
        # A source without a target has no loss, which must not read as 0.
        each = {
            name: summarize(own) for name, own in sources.items() if any(one.weight for one in own.values())
        }
        self._record({"split": "eval", "step": step, **figures, "sources": each})
        counts = ", ".join(f"{tally.weight:,.0f} {head}" for head, tally in tallies.items())
        say(f"{_line('eval', step, figures)}  over {counts} targets")
        for name, own in each.items() if len(sources) > 1 else ():
            say(f"{'':13}loss {own['loss']:.4f}{_bits(own)}  on {name!r}")

    def finish(self) -> None:
        if self._computed:
            say(
                f"The loss went from {self._losses[0]:.4f} to {self._losses[-1]:.4f} in "
                f"{time.perf_counter() - self._started:.0f} s. "
                f"Steps spent {self._share_waited:.1%} of their time waiting for data."
            )

    @property
    def _share_waited(self) -> float:
        return self._waited / (self._waited + self._computed)

    def _record(self, entry: Mapping[str, object]) -> None:
        if self._metrics_file and jax.process_index() == 0:
            with open(self._metrics_file, "a", encoding="utf-8") as file:
                print(json.dumps(entry), file=file)


def _line(kind: str, step: int, figures: Mapping[str, float]) -> str:
    accuracies = [f"{name} {value:.2%}" for name, value in figures.items() if name.endswith("_accuracy")]
    return "  ".join([f"{kind} {step:>6}", f"loss {figures['loss']:.4f}{_bits(figures)}", *accuracies])


def _bits(figures: Mapping[str, float]) -> str:
    return f"  bits per byte {figures['bits_per_byte']:.4f}" if "bits_per_byte" in figures else ""
