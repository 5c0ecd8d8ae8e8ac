"""A prepared folder's metadata: which records make a split, and how an example is decoded.

TFDS is given parsed JSON, never a name or a path, so it has nothing to look up on the network.
"""

import functools
import glob
import json
import os
import re
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError, quoted
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import refuse_pointer
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.splits import check_splits
from jax_pretrain_data._src.text.columns import Record

_INFO = "dataset_info.json"
_CLASS_NAME = re.compile(r'"(?:pythonClassName|python_class_name|type)": "([\w.]+\.\w+)"')


class TakenRecords(NamedTuple):
    file: File
    records: range  # those that the split takes
    stored: int  # how many the file has


class Prepared:
    def __init__(self, files: FileSystem, folder: str) -> None:
        self._files, self._info_file = files, _find_info(files, folder)
        self._folder, self._info = os.path.dirname(self._info_file.path), _read_json(self._info_file)
        self.file_format = self._info.get("fileFormat") or "tfrecord"
        if self.file_format not in ("tfrecord", "array_record", "parquet"):
            raise ConfigError(
                f"path: {self._folder} has the file format {quoted(self.file_format)}. "
                "Prepare it as array_record, parquet or tfrecord."
            )
        self.features = self._file("features.json")

    def _file(self, name: str) -> File:
        path = os.path.join(self._folder, name)
        if not (file := self._files.as_listed().file(path)):
            raise DataError(f"{path}: this file of the data set is missing. Copy or prepare it again.")
        refuse_pointer(file)
        return file

    def shards(self, split: str) -> list[TakenRecords]:
        splits = self._splits()
        try:
            instructions = splits[split].file_instructions
        except (KeyError, ValueError, AssertionError) as error:
            raise ConfigError(
                f"split: {quoted(split)} is not a split or slice of {self._folder} ({type(error).__name__}). "
                f"It has {', '.join(splits) or 'none'}; a slice looks like 'train[:90%]'."
            ) from None
        if not instructions:
            raise ConfigError(f"split: {quoted(split)} selects no record of {self._folder}. Widen it.")
        names = [os.path.relpath(one.filename, "/") for one in instructions]
        if re.search(r"\ball\b", split):  # Splits that are spelt out are meant.
            check_splits(names)
        self._files._snapshot().expect(os.path.join(self._folder, name) for name in names)
        return [
            TakenRecords(file, range(one.skip, one.skip + one.take), one.examples_in_shard)
            for file, one in zip(self._files.map(self._file, names), instructions, strict=True)
        ]

    def _splits(self) -> Any:
        import tensorflow_datasets as tfds

        def split_info(split: dict[str, Any]) -> Any:
            names = {"template": split["filepathTemplate"]} if split.get("filepathTemplate") else {}
            template = tfds.core.ShardedFileTemplate(
                data_dir="/", dataset_name=self._info["name"], filetype_suffix=self.file_format, **names
            )
            lengths = [int(length) for length in split.get("shardLengths", ())]
            return tfds.core.SplitInfo(split["name"], lengths, num_bytes=0, filename_template=template)

        try:
            return tfds.core.SplitDict([split_info(split) for split in self._info["splits"]])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise _not_metadata(self._info_file, error) from None

    @functools.cached_property
    def _decoding(self) -> tuple[Any, Any]:
        import tensorflow_datasets as tfds

        described = _read_json(self.features)
        for name in _CLASS_NAME.findall(json.dumps(described)):
            if not name.startswith("tensorflow_datasets."):  # TFDS would import the module.
                raise DataError(
                    f"{self.features.path}: it names the feature class {quoted(name)}, and loading that "
                    "could run code. Pass the data set's own `as_data_source` as the source instead."
                )
        try:
            features = tfds.features.FeatureConnector.from_json(described)
        except Exception as error:  # TFDS raises nothing narrower.
            raise _not_metadata(self.features, error) from None
        return features, _decoders(features)

    def decode(self, example: bytes | BadContent) -> Record | BadContent:
        """Text becomes strings, and images stay encoded."""
        if isinstance(example, BadContent):
            return example
        features, decoders = self._decoding
        try:
            return features.deserialize_example_np(example, decoders=decoders)
        except MemoryError:
            raise
        except Exception as error:
            reason = quoted(str(error).strip().rpartition("\n")[2])
            return BadContent(
                f"it is not an example with the data set's features ({reason}). Prepare it again."
            )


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


def _find_info(files: FileSystem, folder: str) -> File:
    """The folder may also be one or two levels up: that of the data set's name, or of its config."""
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
        raise ConfigError(
            f"path: {folder} holds several data sets or versions. Add one of {quoted(choices)}."
        )
    raise ConfigError(
        f"path: {folder} holds no {_INFO}. Name a folder that `tfds build` has prepared, "
        "or a data set's name together with `data_dir`. Nothing is downloaded."
    )


def _read_json(file: File) -> dict[str, Any]:
    refuse_pointer(file)
    try:
        return {**json.loads(file.read(0, file.size))}
    except (ValueError, TypeError, RecursionError) as error:
        raise _not_metadata(file, error) from None


def _not_metadata(file: File, error: Exception) -> DataError:
    return DataError(
        f"{file.path}: it is not what TFDS writes ({quoted(error)}). Prepare the data set again."
    )
