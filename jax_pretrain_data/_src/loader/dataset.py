"""The public `Loader`, and its views as Grain datasets. It joins a config, its run and this host's graph."""

import copy
import dataclasses
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.loader.colocated import ColocatedGraph, ColocatedPrefetcher
from jax_pretrain_data._src.loader.config import Config, Keys, make_settings, naming_file, read_keys
from jax_pretrain_data._src.loader.find import find
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.iterator import LoaderIterator
from jax_pretrain_data._src.loader.placement import placement_of
from jax_pretrain_data._src.loader.prefetch import threads_and_depth
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.validation import ValidationSettings, check_held_out, validation_keys
from jax_pretrain_data._src.packing.rows import Span
from jax_pretrain_data._src.text.tokenizers.encoder import LoadedTokenizer


@dataclasses.dataclass(frozen=True)
class _Map:
    """A user's function of each finished batch. It is random if it has a `seed`."""

    transform: Any
    seed: int | None

    def __call__(self, batch: Any, step: int) -> Any:
        transform = self.transform
        if self.seed is None:
            return transform.map(batch) if isinstance(transform, grain.transforms.Map) else transform(batch)
        apply = transform.random_map if isinstance(transform, grain.transforms.RandomMap) else transform
        return apply(batch, grain.experimental.RngPool(self.seed).acquire_rng(step))


class Batches(grain.IterDataset[Any]):
    """A loader's batches, or what `map` and `random_map` make of them. Either saves for any process count."""

    def __init__(self, graph: Graph, after: Sequence[_Map] = ()) -> None:
        super().__init__()
        self._graph, self._after = graph, after

    def __iter__(self) -> LoaderIterator:
        prefetcher = ColocatedPrefetcher(self._graph) if isinstance(self._graph, ColocatedGraph) else None
        return LoaderIterator(self._graph, self._after, prefetcher=prefetcher)

    def __len__(self) -> int:
        """The exact number of steps. `TypeError` if there is no end."""
        return self._graph.run.schedule.length()

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        return "Loader"

    @property
    def _element_spec(self) -> Any:
        """What `grain.experimental.get_element_spec` asks for."""
        spec = self._graph.batch_spec(0)
        for transform in (mapped.transform for mapped in self._after):
            if not hasattr(transform, "output_spec"):
                raise ValueError(
                    f"{transform} has no `output_spec` method, so the spec of its results is unknown."
                )
            spec = transform.output_spec(spec)
        return spec

    def map(self, transform: grain.transforms.Map | Callable[[Any], Any]) -> "Batches":
        """Applies `transform` to each batch, in the thread that calls `next`."""
        return Batches(self._graph, [*self._after, _Map(transform, seed=None)])

    def random_map(
        self,
        transform: grain.transforms.RandomMap | Callable[[Any, np.random.Generator], Any],
        *,
        seed: int | None = None,
    ) -> "Batches":
        """Like `map`, with a generator that depends on `seed` and the step, and is the same on every host."""
        if seed is None:
            raise ValueError("random_map needs a seed. Call random_map(transform, seed=...).")
        return Batches(self._graph, [*self._after, _Map(transform, seed)])


class _BatchesByStep(grain.MapDataset[dict[str, Any]]):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.dataset())
        self._graph = graph

    def __reduce__(self) -> tuple[Any, ...]:
        return _BatchesByStep, (self._graph,)

    def __len__(self) -> int:
        return len(self._parent)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        return self._graph.finish_on_devices(self._parent[index])

    def __str__(self) -> str:
        return "Loader"

    @property
    def _element_spec(self) -> Any:
        return self._graph.batch_spec(0)

    def to_iter_dataset(self, read_options: Any = None, *, allow_nones: bool = False) -> Any:
        """By default with the loader's `threads`. Grain would keep 500 batches on the devices."""
        threads, depth = threads_and_depth(self._graph)
        read_options = read_options or grain.ReadOptions(
            threads, depth if self._graph.run.settings.prefetch else min(depth, threads + 2)
        )
        return super().to_iter_dataset(read_options, allow_nones=allow_nones)


class Loader(Batches):
    """Batches that are a pure function of the data, the config and the step.

    Making one opens the sources and builds whatever the cache lacks.

    Args:
        sharding: Its first entry shards rows, and its second tokens. None gives whole NumPy batches.
        host: Or `(index, count)`, for that host's share of each batch, in NumPy.
        colocated: Under a single controller such as Pathways, each accelerator host builds its own rows.
        **keys: A config's top-level keys. Nested ones may be mappings or objects.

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

    def __init__(
        self,
        *,
        sharding: NamedSharding | None = None,
        host: tuple[int, int] | None = None,
        colocated: bool = False,
        **keys: Unpack[Keys],
    ) -> None:
        settings, placement = make_settings(keys), placement_of(sharding, host)
        placement.check_batch_sizes(settings)  # before the sources, which may take long to tokenise
        if colocated and sharding is None:
            raise ConfigError("colocated: it needs `sharding`, whose mesh says which hosts build rows.")
        super().__init__((ColocatedGraph if colocated else Graph)(Run(settings), placement))

    @classmethod
    def from_config(
        cls,
        config: Config,
        overrides: Sequence[str] = (),
        sharding: NamedSharding | None = None,
        *,
        host: tuple[int, int] | None = None,
        colocated: bool = False,
    ) -> Self:
        """A loader from a YAML file or a mapping, with overrides of the form `dotted.key=value`."""
        with naming_file(config):
            keys = make_settings(read_keys(config, overrides))._keys()
            return cls(sharding=sharding, host=host, colocated=colocated, **keys)

    @property
    def tokenizer(self) -> LoadedTokenizer | None:
        """The run's tokenizer: `encode`, `decode`, `vocab_size`, `bos_id` and `eos_id`. None without one."""
        encoder = self._graph.run.context.encoder
        return LoadedTokenizer(encoder) if encoder else None

    def validation(self, overrides: Sequence[str] = ()) -> "Loader":
        """A loader of the records that `holdout` keeps from training: each once, in stored order.

        It has this loader's sharding or host, filters and `source_ids`, but no weights, budgets or stages.

        Args:
            overrides: Of the form `dotted.key=value`, such as `batch_size=8`.
        """
        run, placement = self._graph.run, self._graph.placement
        keys = validation_keys(run.settings)
        if keys["cache"] == "rebuild":  # This loader has done that.
            keys["cache"] = "auto"
        keys = make_settings(read_keys(keys, overrides))._keys()
        settings = ValidationSettings(**keys, may_fail=tuple(run.unopened.errors))
        placement.check_batch_sizes(settings)
        check_held_out(held_out := Run(settings), run)
        loader = copy.copy(self)
        loader._graph = type(self._graph)(held_out, placement)
        return loader

    def check_hosts(self) -> None:
        """Checks that the mesh's processes, or all of JAX's without a mesh, have equal data and settings.

        It is a collective, so each of them must call it. If they differ in anything that decides a batch,
        each raises a `ConfigError` that names the processes and the source or key. With a mesh, the first
        `next()` calls it if nobody has.
        """
        self._graph.check_hosts()

    def batch(self, step: int) -> dict[str, Any]:
        """One step's batch, without reading any other. `IndexError` past the end."""
        return self._graph.batch(operator.index(step))

    def trace(self, step: int) -> list[list[Span]]:
        """The spans of records in each row of a step's whole batch. A filler row has none."""
        return self._graph.run.trace(operator.index(step))

    def find(
        self, source: str, file: str | os.PathLike[str], record: int, stop: int | None = None
    ) -> list[tuple[int, int]]:
        """Each `(step, row)` before step `stop` that holds a record. It reads no batch.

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
        return self._graph.at(step).warmup_batch(step)

    def as_map_dataset(self) -> grain.MapDataset[dict[str, Any]]:
        """The batches as a Grain dataset indexed by step. If endless, its length is `sys.maxsize`."""
        return _BatchesByStep(self._graph)


def run_of(loader: Loader) -> Run:
    """The loader's sources and schedule, which are the same on every host."""
    return loader._graph.run
