"""`Loader`, which joins a config, its run, and this host's graph."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

import grain
import jax
from jax.sharding import NamedSharding

from jax_pretrain_data._src.config import Config, Keys, make_settings, read_keys
from jax_pretrain_data._src.core.errors import prefixed
from jax_pretrain_data._src.loader.datasets import Batches, BatchesByStep
from jax_pretrain_data._src.loader.find import find
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.placement import MeshPlacement, Placement
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.validation import ValidationSettings, check_held_out, validation_keys
from jax_pretrain_data._src.packing.rows import Span


class Loader(Batches):
    """Batches that are a pure function of the data, the config and the step.

    Making one opens the sources and builds whatever the cache lacks.

    Args:
        sharding: Its first entry shards rows, and its second tokens. None gives whole NumPy batches.
        **keys: The config's top-level keys (`docs/config.md`), with objects for the nested ones.

    >>> loader = Loader(
    ...     sources={"toy": [[1, 2, 3], [4, 5]]},
    ...     packing={"method": "concat", "length": 4},
    ...     transforms=[{"kind": "next_token"}],
    ...     batch_size=2,
    ...     shuffle=False,
    ... )
    >>> loader.batch(0)["input_ids"].tolist(), loader.batch(0)["targets"].tolist()
    ([[1, 2, 3, 4], [5, 0, 0, 0]], [[2, 3, 0, 5], [0, 0, 0, 0]])
    """

    def __init__(self, *, sharding: NamedSharding | None = None, **keys: Unpack[Keys]) -> None:
        settings, placement = make_settings(keys), _placement(sharding)
        placement.check_batch_sizes(settings)  # before the sources, which may take long to tokenise
        super().__init__(Graph(Run(settings), placement))
        self._sharding = sharding

    @classmethod
    def from_config(
        cls, config: Config, overrides: Sequence[str] = (), sharding: NamedSharding | None = None
    ) -> Self:
        """A loader from a YAML file or a mapping, with overrides of the form `dotted.key=value`."""
        with prefixed("" if isinstance(config, Mapping) else f"{config}: "):
            return cls(sharding=sharding, **make_settings(read_keys(config, overrides))._keys())

    def validation(self, overrides: Sequence[str] = ()) -> "Loader":
        """A loader of the records that `holdout` keeps from training: each once, in stored order.

        It has this loader's sharding, filters and `source_ids`, but none of its weights, budgets or stages.

        Args:
            overrides: Of the form `dotted.key=value`, such as `batch_size=8`.
        """
        run = self._graph.run
        keys = validation_keys(run.settings)
        if keys["cache"] == "rebuild":  # This loader has done that.
            keys["cache"] = "auto"
        keys = make_settings(read_keys(keys, overrides))._keys()
        settings = ValidationSettings(**keys, may_fail=tuple(run.unopened.errors))
        _placement(self._sharding).check_batch_sizes(settings)
        check_held_out(held_out := Run(settings), run)
        loader = Loader.__new__(Loader)
        loader.__setstate__((held_out, self._sharding))
        return loader

    def __getstate__(self) -> tuple[Run, NamedSharding | None]:
        return self._graph.run, self._sharding

    def __setstate__(self, state: tuple[Run, NamedSharding | None]) -> None:
        run, self._sharding = state
        super().__init__(Graph(run, _placement(self._sharding)))

    def check_hosts(self) -> None:
        """Checks that the mesh's processes, or all of JAX's without a mesh, have equal data and settings.

        It is a collective, so each of them must call it. If they differ in anything that decides a batch,
        each raises a `ConfigError` that names the processes and the source or key. With a mesh, the first
        `next()` calls it if nobody has.
        """
        self._graph.hosts.check()

    def batch(self, step: int) -> dict[str, Any]:
        """One step's batch, without reading any other. `IndexError` past the end."""
        return self._graph.batch(operator.index(step))

    def trace(self, step: int) -> list[list[Span]]:
        """For each row of a step's batch, the spans of records that it holds. A filler row has none."""
        return self._graph.run.trace(operator.index(step))

    def find(
        self, source: str, file: str | os.PathLike[str], record: int, stop: int | None = None
    ) -> list[tuple[int, int]]:
        """The step and row of each place, before step `stop`, whose trace holds a record. It reads no step.

        Args:
            file: Its path, or the last whole components of that. A Python source's is its name.
            record: From 0 within that file.
            stop: By default the run's end. An endless loader needs it.
        """
        stop = None if stop is None else operator.index(stop)
        return find(self._graph.run, source, os.fspath(file), operator.index(record), stop).places

    def spec(self, step: int = 0) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes, types and shardings of a step's batch, for compiling ahead of time."""
        return self._graph.batch_spec(step)

    def warmup_batch(self, step: int = 0) -> dict[str, Any]:
        """A valid synthetic batch of `spec(step)` with no padding, which fills every capacity."""
        return self._graph.warmup_batch(step)

    def as_map_dataset(self) -> grain.MapDataset[dict[str, Any]]:
        """A Grain dataset whose element s is step s's batch. That of an endless loader has `sys.maxsize`."""
        return BatchesByStep(self)


def run_of(loader: Loader) -> Run:
    """For front ends that place batches in their own way."""
    return loader._graph.run


def _placement(sharding: NamedSharding | None) -> Placement:
    return Placement() if sharding is None else MeshPlacement(sharding)
