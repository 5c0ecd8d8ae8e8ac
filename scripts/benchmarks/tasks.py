"""What a section is made of."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.timing import CORES

WORKER_COUNTS = [{"workers": count} for count in (0, CORES, 2 * CORES)]  # the settings of a torch DataLoader


@dataclasses.dataclass(frozen=True)
class Size:
    share: float  # of the data that a section's method describes
    seconds: float  # the least that one measurement lasts
    rounds: int

    def of(self, count: int) -> int:
        return max(1, round(count * self.share))


FULL = Size(share=1, seconds=1.5, rounds=3)
BESIDE = Size(share=1, seconds=0.4, rounds=7)  # Short turns, so that both versions meet the same machine.


@dataclasses.dataclass(frozen=True)
class Rate:
    """One way to do a task. `function(seconds=..., **arguments, **setting)` measures it, in the task's unit.

    All its measurements share one process, so the function may keep what it opens with `functools.cache`.
    """

    function: str  # as `module.name`
    arguments: Mapping[str, Any]
    name: str = "jax_pretrain_data"
    venv: str | None = None
    settings: Sequence[Mapping[str, Any]] = ({},)  # Each is tried, and the fastest counts.
    target: float | None = None  # how many times this rate ours should reach
    gives: str = ""  # what it delivers, for the README
    package: Path | None = None  # the folder of another version of our package, if it runs on one


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    unit: str
    ours: Rate
    peers: Sequence[Rate] = ()
    references: Sequence[Rate] = ()  # Other work, such as a limit, that puts our rate in proportion.
    check: Callable[[], None] | None = None  # Raises unless the peers do the same work as we do.
    headline: bool = False  # whether the README shows it
    tokenises: bool = False  # If so, the tables say which version of `tokenizers` each side had.


@dataclasses.dataclass(frozen=True)
class Figure:
    """A measurement other than a rate. The unit of a ratio is "x"."""

    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    headline: bool = False
