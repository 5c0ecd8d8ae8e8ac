"""The `preprocess` key: transforms of records, which run once, when the token cache is built.

A transform's random numbers depend on the record's content alone, so a record that is read again for its
attachments comes out as it did when it was tokenised.
"""

import abc
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import grain
import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, prefixed, quoted
from jax_pretrain_data._src.core.named_classes import code_of, stored_name
from jax_pretrain_data._src.core.options import Options, Seed
from jax_pretrain_data._src.corpus.shards import Chunk, DerivedShard, Shard
from jax_pretrain_data._src.text.columns import Columns, Record, as_record, renamed
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizing import Vocabulary

Apply = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any] | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordTransform(Options, abc.ABC):
    """The base of a source's `preprocess` steps: a frozen dataclass whose fields are its keys in YAML.

    Attributes:
        seed: With a record's content, it decides the random choices. The run's seed does not.
        version: Change it to build the token cache again.
    """

    seed: Seed = 0
    version: int | str = 0

    @abc.abstractmethod
    def apply(self, record: dict[str, Any], rng: np.random.Generator) -> Mapping[str, Any] | None:
        """The new record, or None to drop it. Raise `BadContent` for one that is unusable."""

    def bind(self, vocabulary: Vocabulary | None) -> Apply:
        """What to call for each record. Define it to look at the tokenizer, if the run has one."""
        return self.apply


BASES = {
    "ext.RecordTransform": RecordTransform,
    "Grain's Map": grain.transforms.Map,
    "RandomMap": grain.transforms.RandomMap,
    "Filter": grain.transforms.Filter,
}


def describe(transform: Any) -> dict[str, Any]:
    """A transform's name, fields and version, for states and cache keys.

    The fields of one of Grain's are its public attributes, and its `_private_arguments`.
    """
    if isinstance(transform, Options):
        fields = transform._keys()
    else:
        public = {name: value for name, value in vars(transform).items() if not name.startswith("_")}
        fields = public | _private_arguments(transform)
    try:
        plain = json.loads(json.dumps(fields))
    except (TypeError, ValueError):
        raise ConfigError(
            f"preprocess: {type(transform).__name__} has {quoted(fields)}, but a cache key can hold only "
            "JSON values. Start the names of other attributes with an underscore."
        ) from None
    return {"kind": stored_name(transform), "version": getattr(transform, "version", 0), **plain}


def _private_arguments(transform: Any) -> dict[str, Any]:
    """The JSON values that a transform's constructor keeps as in `self._rate = rate`."""
    found = {}
    for name in inspect.signature(type(transform)).parameters:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            found[f"_{name}"] = json.loads(json.dumps(vars(transform)[f"_{name}"]))
    return found


class Preprocessing:
    """A source's `columns`, and then its transforms. Making one may compile a tokenizer."""

    def __init__(self, columns: Columns, transforms: Sequence[Any], encoder: Encoder | None) -> None:
        self.columns = columns
        self._steps = []
        vocabulary = Vocabulary(encoder) if encoder else None
        for number, transform in enumerate(transforms):
            with prefixed(f"preprocess.{number}."):
                self._steps.append(_bound(transform, vocabulary))

    def apply(self, stored: Any) -> Record | BadContent | None:
        record = renamed(stored, self.columns)
        for step in self._steps:
            if isinstance(record, BadContent):
                break
            try:
                result = step(dict(record))
            except BadContent as problem:
                return problem.with_traceback(None)
            if result is None:
                return None
            record = as_record(result)
        return record


class Preprocessed(DerivedShard):
    """A shard's records after `columns` and the transforms. A dropped record is None, so that none moves."""

    def __init__(
        self,
        shard: Shard,
        columns: Columns,
        transforms: Sequence[Any],
        described: list[Any],
        encoder: Encoder | None,
    ) -> None:
        super().__init__(shard, [shard.settings, columns, described])
        self._preprocessing = functools.partial(Preprocessing, columns, transforms, encoder)

    def scan(self) -> Iterator[Any]:
        for chunk in self.scan_chunks():
            yield from chunk.records

    def scan_chunks(self) -> Iterator[Chunk]:
        done, preprocessing = 0, self._preprocessing()
        for chunk in self.original.scan_chunks():
            records = []
            for record in chunk.records:
                try:
                    records.append(preprocessing.apply(record))
                except Exception as error:
                    error.add_note(f"In `preprocess`, on {self.locate(done)}.")
                    raise
                done += 1
            yield chunk._replace(records=records)


def cache_description(transforms: Sequence[Any]) -> list[Any]:
    return [[describe(transform), code_of(type(transform))] for transform in transforms]


def _bound(transform: Any, vocabulary: Vocabulary | None) -> Callable[[dict[str, Any]], Any]:
    if not isinstance(transform, RecordTransform):
        return functools.partial(_call_grains, transform)
    apply = transform.bind(vocabulary)
    return lambda record: apply(record, _generator(transform, record))


def _call_grains(transform: Any, record: dict[str, Any]) -> Any:
    if isinstance(transform, grain.transforms.Filter):
        return record if transform.filter(record) else None
    if isinstance(transform, grain.transforms.RandomMap):
        result = transform.random_map(record, _generator(transform, record))
    else:
        result = transform.map(record)
    if result is None:  # A forgotten `return` would otherwise drop every record.
        raise ConfigError(f"preprocess: {type(transform).__name__} gave None. To drop records, use a Filter.")
    return result


def _generator(transform: Any, record: Record) -> np.random.Generator:
    """The same record gives the same numbers, in whichever file, place or format it is stored."""
    present = {name: value for name, value in record.items() if value is not None}
    content = [stored_name(transform), getattr(transform, "seed", 0), present]
    key = hashlib.blake2b(json.dumps(content, sort_keys=True, default=_as_json).encode(), digest_size=16)
    return np.random.Generator(np.random.Philox(key=np.frombuffer(key.digest(), "<u8")))


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
