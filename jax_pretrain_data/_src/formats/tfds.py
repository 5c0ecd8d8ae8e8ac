"""`format: tfds`: data sets that TensorFlow Datasets has prepared, read without TensorFlow.

`dataset_info.json` says which records of which files make a split, and `features.json` how to decode them.
Our own shards read the files, and TFDS only works out the slices and decodes the examples. It is given parsed
JSON, never a name or a path, so it has nothing to look up on the network.
"""

import dataclasses
import functools
import glob
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.corpus.shards import NumberedRecords
from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.tf_example import ArrayRecords, TfRecords
from jax_pretrain_data._src.storage.file_kinds import refuse_pointer

_INFO = "dataset_info.json"
_CLASS_NAME = re.compile(r'"(?:pythonClassName|python_class_name|type)": "([\w.]+\.\w+)"')


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tfds(ext.Format):
    """A data set that TensorFlow Datasets has prepared, as ArrayRecord, Parquet or TFRecord.

    Attributes:
        path: The prepared folder. With `data_dir`, a name such as `c4/en:3.1.0`.
        data_dir: The folder that holds data sets by name.
        split: A split, slice or sum in TFDS's syntax, such as `train[:90%]`.
    """

    data_dir: str | os.PathLike[str] | None = dataclasses.field(default=None, metadata=ext.LOCATION)
    split: str = "train"

    def _validate(self) -> None:
        super()._validate()
        if isinstance(self.path, tuple):
            raise ext.ConfigError("path: got a list, but a tfds source is one data set. Make one of each.")

    def shards(self, files: ext.FileSystem) -> Sequence[ext.Shard]:
        named = str(self.path)
        if self.data_dir is not None:
            named = os.path.join(self.data_dir, named.replace(":", "/"))
        info_file = _find_info(files, os.path.expanduser(named))
        folder, info = os.path.dirname(info_file.path), _read_json(info_file)

        def find(name: str) -> ext.File:
            path = os.path.join(folder, name)
            if not (file := files.as_listed().file(path)):
                raise ext.DataError(
                    f"{path}: this file of the data set is missing. Copy or prepare it again."
                )
            refuse_pointer(file)
            return file

        info["fileFormat"] = info.get("fileFormat") or "tfrecord"
        shard_of = self._shard_maker(info["fileFormat"], folder)
        features = _Features(find("features.json"))
        slices = self._slices(_splits(info, info_file), folder)
        names = [os.path.relpath(taken.filename, "/") for taken in slices]
        if re.search(r"\ball\b", self.split):  # Splits that are spelt out are meant.
            ext.check_splits(names)
        files._snapshot().expect(os.path.join(folder, name) for name in names)
        stored = map(shard_of, files.map(find, names))
        return [_Slice(shard, taken, features) for shard, taken in zip(stored, slices, strict=True)]

    def _shard_maker(self, file_format: str, folder: str) -> Callable[[ext.File], ext.Shard]:
        """Makes shards whose records have one column, with an example that is still serialised."""
        if file_format == "parquet":
            from jax_pretrain_data._src.formats.arrow.shard import ArrowShard, block_cache

            return functools.partial(ArrowShard, cache=block_cache(self.shuffle_window))
        if file_format not in ("tfrecord", "array_record"):
            raise ext.ConfigError(
                f"path: {folder} has the file format {ext.quoted(file_format)}. Prepare it as array_record, "
                "parquet or tfrecord."
            )
        kind = TfRecords if file_format == "tfrecord" else ArrayRecords
        return lambda file: kind(file, lambda example: {"example": example})

    def _slices(self, splits: Any, folder: str) -> list[Any]:
        """TFDS's `FileInstruction`s for `split`. Each is a run of records in one file."""
        try:
            slices = splits[self.split].file_instructions
        except (KeyError, ValueError, AssertionError) as error:
            raise ext.ConfigError(
                f"split: {ext.quoted(self.split)} is not a split or slice of {folder} "
                f"({type(error).__name__}). It has {', '.join(splits) or 'none'}; a slice looks like "
                "'train[:90%]'."
            ) from None
        if not slices:
            raise ext.ConfigError(f"split: {ext.quoted(self.split)} selects no record of {folder}. Widen it.")
        return slices


class _Slice(ext.Shard):
    """The records that a split takes of one file, decoded."""

    def __init__(self, stored: ext.Shard, instruction: Any, features: "_Features") -> None:
        super().__init__(stored.file)
        self._stored, self._features, self._listed_count = stored, features, instruction.examples_in_shard
        self.first, self._stop = instruction.skip, instruction.skip + instruction.take
        self.settings = ["tfds", features.file.identity, self.first, self._stop, self._listed_count]

    def scan(self) -> Iterator[ext.Scanned]:
        count = 0
        # A slice stops early. A whole file is read to its end, to see that nothing more is there.
        stop = self._stop if self._stop < self._listed_count else None
        for count, stored in enumerate(itertools.islice(self._stored.scan_records(), stop), 1):
            if self.first < count <= self._stop:
                size = len(example) if isinstance(example := _example(stored), bytes) else 0
                progress = self.file.size * count // self._listed_count
                yield ext.Scanned(self._features.decode(example), size, progress)
        if count != stop:
            self._check_count(count)

    def by_number(self, context: Any) -> NumberedRecords | None:
        if (stored := self._stored.by_number(dataclasses.replace(context, shows_all_columns=True))) is None:
            return None
        self._check_count(len(stored))
        return _SliceRecords(stored, range(self.first, self._stop), self._features)

    def _check_count(self, count: int) -> None:
        if count != self._listed_count:
            raise ext.DataError(
                f"{self.file.path}: it holds {count:,} records, but {_INFO} lists {self._listed_count:,}, so "
                "it is cut off or from another version. Copy or prepare it again."
            )


class _SliceRecords(NumberedRecords):
    def __init__(self, stored: NumberedRecords, taken: range, features: "_Features") -> None:
        self._stored, self._taken, self._features = stored, taken, features
        if stored.blocks is not None:
            self.blocks = np.clip(stored.blocks - taken.start, 0, len(taken))
            self.decoded_bytes = stored.decoded_bytes * len(taken) // max(1, len(stored))
            self.must_decode = stored.must_decode

    def __len__(self) -> int:
        return len(self._taken)

    def will_read(self, records: np.ndarray) -> None:
        self._stored.will_read(records + self._taken.start)

    def read(self, records: np.ndarray) -> Sequence[dict[str, Any] | ext.BadContent]:
        stored = self._stored.read(records + self._taken.start)
        return [self._features.decode(_example(record)) for record in stored]


def _example(stored: Any) -> bytes | ext.BadContent:
    return stored if isinstance(stored, ext.BadContent) else next(iter(stored.values()))


class _Features:
    """Decodes examples as `features.json` says. Text becomes strings, and images stay encoded."""

    def __init__(self, file: ext.File) -> None:
        self.file = file

    def decode(self, example: bytes | ext.BadContent) -> dict[str, Any] | ext.BadContent:
        if isinstance(example, ext.BadContent):
            return example
        deserialise = self._deserialise
        try:
            return deserialise(example)
        except MemoryError:
            raise
        except Exception as error:  # TFDS raises nothing narrower.
            reason = ext.quoted(str(error).strip().rpartition("\n")[2])
            return ext.BadContent(
                f"it is not an example with the data set's features ({reason}). Prepare it again."
            )

    @functools.cached_property
    def _deserialise(self) -> Callable[[bytes], dict[str, Any]]:
        import tensorflow_datasets as tfds

        description = _read_json(self.file)
        for name in _CLASS_NAME.findall(json.dumps(description)):
            if not name.startswith("tensorflow_datasets."):  # TFDS would import the module.
                raise ext.DataError(
                    f"{self.file.path}: it names the feature class {ext.quoted(name)}, and loading that "
                    "could run code. Pass the data set's own `as_data_source` as the source instead."
                )
        try:
            features = tfds.features.FeatureConnector.from_json(description)
        except Exception as error:
            raise _not_metadata(self.file, error) from None
        return functools.partial(features.deserialize_example_np, decoders=_decoders(features))


def _decoders(feature: Any) -> Any:
    """For each leaf of `feature`, what replaces TFDS's own decoding, or None."""
    import tensorflow_datasets as tfds

    class Stored(tfds.decode.SkipDecoding):
        def decode_batch_example_np(self, values: Any) -> Any:
            return self.decode_example_np(values)

        decode_ragged_example_np = decode_batch_example_np

    class AsString(Stored):
        def decode_example_np(self, values: Any) -> Any:
            return values.decode() if isinstance(values, bytes) else list(map(self.decode_example_np, values))

    def choose(feature: Any) -> Any:
        kinds = tfds.features
        if isinstance(feature, kinds.FeaturesDict):
            return {name: choose(inner) for name, inner in feature.items()}
        if isinstance(feature, kinds.Sequence):
            return choose(feature.feature)
        if isinstance(feature, kinds.Image):
            return Stored()
        if isinstance(feature, kinds.Text) and feature.np_dtype in (np.str_, np.object_):
            return AsString()
        # TFDS would decode a sequence of numbers one number at a time.
        is_plain = type(feature) in (kinds.Tensor, kinds.Scalar, kinds.ClassLabel) and feature.shape == ()
        return Stored() if is_plain and feature.get_serialized_info() == feature.get_tensor_info() else None

    return choose(feature)


def _find_info(files: ext.FileSystem, folder: str) -> ext.File:
    """The `dataset_info.json` in `folder`, or below it: the folder may be that of a name, or of a config."""
    if file := files.file(os.path.join(folder, _INFO)):
        return file
    found = [
        file for depth in ("*", "*/*") for file in files.glob(os.path.join(glob.escape(folder), depth, _INFO))
    ]
    found = [file for file in found if "incomplete" not in file.path.split("/")[-2]]
    if len(found) == 1:
        return found[0]
    if found:
        choices = sorted(os.path.relpath(os.path.dirname(file.path), folder) for file in found)
        raise ext.ConfigError(
            f"path: {folder} holds several data sets or versions. Add one of {ext.quoted(choices)}."
        )
    raise ext.ConfigError(
        f"path: {folder} holds no {_INFO}. Name a folder that `tfds build` has prepared, "
        "or a data set's name together with `data_dir`. Nothing is downloaded."
    )


def _splits(info: dict[str, Any], file: ext.File) -> Any:
    """TFDS's `SplitDict`, for the content of a `dataset_info.json`."""
    import tensorflow_datasets as tfds

    def split_info(split: dict[str, Any]) -> Any:
        names = {"template": split["filepathTemplate"]} if split.get("filepathTemplate") else {}
        template = tfds.core.ShardedFileTemplate(
            data_dir="/", dataset_name=info["name"], filetype_suffix=info["fileFormat"], **names
        )
        lengths = [int(length) for length in split.get("shardLengths", ())]
        return tfds.core.SplitInfo(split["name"], lengths, num_bytes=0, filename_template=template)

    try:
        return tfds.core.SplitDict([split_info(split) for split in info["splits"]])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _not_metadata(file, error) from None


def _read_json(file: ext.File) -> dict[str, Any]:
    refuse_pointer(file)
    try:
        return {**json.loads(file.read(0, file.size))}
    except (ValueError, TypeError, RecursionError) as error:
        raise _not_metadata(file, error) from None


def _not_metadata(file: ext.File, error: Exception) -> ext.DataError:
    return ext.DataError(
        f"{file.path}: it is not what TFDS writes ({ext.quoted(error)}). Prepare the data set again."
    )
