"""From a YAML file or a mapping to `Settings`.

`read_keys` reads the config, spells out its short forms, applies overrides and resolves `${config}/` in
paths. `make_settings` then makes the sources and transforms that it names, and checks every key.
"""

import contextlib
import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Required

import grain

from jax_pretrain_data._src import formats, transforms
from jax_pretrain_data._src.core.errors import ConfigError, DataError, prefixed, quoted
from jax_pretrain_data._src.core.named_classes import classes, make_named
from jax_pretrain_data._src.core.options import Options
from jax_pretrain_data._src.core.strict_yaml import MAX_CHARACTERS, parse_yaml
from jax_pretrain_data._src.derived import CacheMode
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.prepared import format_1
from jax_pretrain_data._src.loader.settings import MicroBatch, Settings
from jax_pretrain_data._src.order.schedule import Stage
from jax_pretrain_data._src.order.weights import with_zeros
from jax_pretrain_data._src.sources.keys import RowKeywords
from jax_pretrain_data._src.storage.decoding import is_valid, open_text
from jax_pretrain_data._src.storage.file_kinds import format_by_name
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.locations import absolute, locations
from jax_pretrain_data._src.storage.search import has_wildcard
from jax_pretrain_data._src.storage.settings import Storage, check_endpoint, default_cache_dir
from jax_pretrain_data._src.text.options import Tokenizer
from jax_pretrain_data._src.transforms.base import BatchTransform

Config = str | os.PathLike[str] | Mapping[str, Any]

_OWN_FOLDER = "${config}/"
_KEYS_OF_SETTINGS = ("tokenizer", "storage", "transforms", "preprocess")
_OUR_CLASSES: tuple[type[Options], ...] = (
    Tokenizer,
    *classes(formats).values(),
    *classes(transforms).values(),
)
_KEYS_OF_PATHS = {"sas_token_files"} | {
    name
    for options in _OUR_CLASSES
    for name, field in options.__dataclass_fields__.items()
    if field.metadata.get("location")
}
_TRANSFORM_BASES = {
    "ext.BatchTransform": BatchTransform,
    "Grain's Map": grain.transforms.Map,
    "RandomMap": grain.transforms.RandomMap,
}


class Keys(RowKeywords, total=False):
    """The keywords of `Loader`, for editors and type checkers. `Settings` describes each."""

    sources: Required[Mapping[str, Any]]
    batch_size: Required[int]
    seed: int
    shuffle: bool
    epochs: int | None
    steps: int | None
    tokens: int | float | str | None
    remainder: Literal["pad", "drop"]
    weights: Mapping[str, float] | None
    accumulation_steps: int | None
    stages: Sequence[Stage | Mapping[str, Any]] | None
    transforms: Sequence[Any] | None
    micro_batch: MicroBatch | Mapping[str, Any] | None
    holdout: float | None
    shrink_to: float | None
    vocab_size: int | None
    allow: Sequence[str]
    bad_records: Literal["raise", "mask"]
    storage: Storage | Mapping[str, Any] | None
    threads: int | None
    prefetch: int | None
    cache_dir: str | os.PathLike[str] | None
    cache: CacheMode


def read_config(config: Config, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """A config as plain keys, to read or edit and then pass to `Loader`, which checks them.

    Short forms are spelt out, overrides of the form `dotted.key=value` are applied, and `${config}/` in a
    path is resolved.

    >>> read_config({"batch_size": 8, "packing": {"length": 4}}, ["packing.length=16"])
    {'batch_size': 8, 'packing': {'length': 16}}
    """
    with naming_file(config):
        return read_keys(config, overrides)


def naming_file(config: Config) -> contextlib.AbstractContextManager[None]:
    """Has a `ConfigError` begin with the config's path, if it has one."""
    return prefixed("" if isinstance(config, Mapping) else f"{config}: ")


def read_keys(config: Config, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The config's top-level keys, after the overrides. `config` itself is left as it is."""
    keys = config if isinstance(config, Mapping) else _read_yaml(os.fspath(config))
    if not isinstance(keys, Mapping):
        raise ConfigError(
            f"it holds {quoted(keys)}, but a config is a mapping with `sources` and `batch_size`."
        )
    keys = _in_long_form(keys)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        dotted, equals, text = override.partition("=")
        path = dotted.strip().split(".")
        if not equals or not all(path):
            raise ConfigError(f"{quoted(dotted)}: an override has the form dotted.key=value.")
        with prefixed(f"{dotted}: "):
            keys = _in_long_form(_with_value(keys, path, _parse_yaml(text)))
    if not isinstance(config, Mapping):
        keys = _with_folder(keys, os.path.dirname(absolute(os.fspath(config))))
    return dict(keys)


def make_settings(keys: Mapping[str, Any]) -> Settings:
    """Nested keys may be objects, or mappings as in YAML."""
    keys = _in_long_form(keys)
    if isinstance(named := keys.get("sources"), Mapping):
        keys["sources"] = {
            name: make_named(
                source,
                f"sources.{name}",
                "format",
                formats,
                {"ext.Format": Format},
                by_extension=format_by_name,
            )
            for name, source in named.items()
        }
    listed = keys.get("transforms") or ()
    if not isinstance(listed, list | tuple):
        raise ConfigError(f"transforms: got {quoted(listed)}, but it must be a list: [next_token]")
    keys["transforms"] = tuple(
        make_named(item, f"transforms.{i}", "kind", transforms, _TRANSFORM_BASES)
        for i, item in enumerate(listed)
    )
    if keys.get("stages") is None:
        keys.pop("stages", None)
    settings = Settings._from_mapping(keys)
    if settings.storage and isinstance(settings.storage.endpoint, str):
        # Now, since the first request would already carry credentials.
        named = locations([*settings.sources.values(), *settings.transforms, settings.tokenizer])
        check_endpoint(settings.storage, [*named, str(settings.cache_dir or default_cache_dir())])
    return settings


def _in_long_form(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the keys of a run or a transform, in which no bare name stands for a mapping.

    >>> _in_long_form({"tokenizer": "bytes", "transforms": ["next_token"]})
    {'tokenizer': {'path': 'bytes'}, 'transforms': [{'kind': 'next_token'}]}
    """

    def of_transform(item: Any) -> Any:
        if isinstance(item, Mapping) and item.get("kind") == "tokenize_text":
            return _in_long_form(item)
        return {"kind": item} if isinstance(item, str) else item

    def of_source(source: Any) -> Any:
        if isinstance(source, Mapping) and isinstance(source.get("preprocess"), list | tuple):
            return {**source, "preprocess": list(map(of_transform, source["preprocess"]))}
        return source

    keys = dict(keys)
    if isinstance(keys.get("tokenizer"), str | os.PathLike):
        keys["tokenizer"] = {"path": keys["tokenizer"]}
    if isinstance(keys.get("transforms"), list | tuple):
        keys["transforms"] = list(map(of_transform, keys["transforms"]))
    if isinstance(keys.get("sources"), Mapping):
        keys["sources"] = {name: of_source(source) for name, source in keys["sources"].items()}
    return keys


def _with_value(node: Any, path: list[str], value: Any) -> Any:
    """A copy of `node` with one value set. A list's length is a valid index, which appends."""
    if not path:
        return value
    key, *rest = path
    if isinstance(node, Options):
        return type(node)._from_mapping(_with_value(node._keys(), path, value))
    if node is None:
        node = [] if key == "0" else {}
    if isinstance(node, Mapping):
        return {**node, key: _with_value(node.get(key), rest, value)}
    if not isinstance(node, list | tuple):
        raise ConfigError(f"{quoted(node)} has no key {quoted(key)}.")
    if not re.fullmatch("[0-9]{1,9}", key) or (index := int(key)) > len(node):
        raise ConfigError(f"{quoted(key)} must be an index from 0 to {len(node)} of that list.")
    return [
        *node[:index],
        _with_value(node[index] if index < len(node) else None, rest, value),
        *node[index + 1 :],
    ]


def _with_folder(node: Any, folder: str) -> Any:
    """A copy of some settings, in which the paths that start with `${config}/` start with `folder`."""
    if isinstance(node, list):
        return [_with_folder(item, folder) for item in node]
    if not isinstance(node, Mapping):
        return node
    # Any key that a class of the user's own adds may be a path.
    is_foreign = "." in str(node.get("format") or node.get("kind"))

    def replaced(key: str, value: Any) -> Any:
        if key == "sources" and isinstance(value, Mapping):
            return {name: _with_folder(source, folder) for name, source in value.items()}
        if key in _KEYS_OF_SETTINGS:
            return _with_folder(value, folder)
        if key in _KEYS_OF_PATHS or (is_foreign and key not in Format.__dataclass_fields__):
            return _as_paths(value, folder, is_glob=str(key).endswith("path"))
        return value

    return {key: replaced(key, value) for key, value in node.items()}


def _as_paths(node: Any, folder: str, *, is_glob: bool) -> Any:
    if isinstance(node, Mapping):
        return {key: _as_paths(value, folder, is_glob=is_glob) for key, value in node.items()}
    if isinstance(node, list):
        return [_as_paths(value, folder, is_glob=is_glob) for value in node]
    if not isinstance(node, str) or not node.startswith(_OWN_FOLDER):
        return node
    rest = node.removeprefix(_OWN_FOLDER)
    path = os.path.join(folder, "") + rest
    if is_glob and has_wildcard(folder):
        # A path is a glob only if nothing has that very name or prefix. The folder's name is never one.
        is_literal = not has_wildcard(rest) if "://" in path else glob.glob(f"{glob.escape(path)}*")
        return path if is_literal else os.path.join(glob.escape(folder), "") + rest
    return path


def _read_yaml(path: str) -> Any:
    files = FileSystem()
    if not (file := files.file(os.path.expanduser(path))):
        raise ConfigError("there is no such config file.")
    try:
        with open_text(file) as text:
            content = text.stream.read(MAX_CHARACTERS + 1)
    except DataError as error:
        raise ConfigError(str(error).removeprefix(f"{file.path}: ")) from None
    if len(content) > MAX_CHARACTERS:
        raise ConfigError("it is too large for a config. Is it a data file?")
    keys = _parse_yaml(content)
    if not format_1.is_its_config(file.path, content, keys, files):
        return keys
    # Format 1 let weights leave a source out. Saying 0 for it changes no row.
    keys = format_1.upgraded_config(keys)
    top, *stages = with_zeros([keys, *(keys.get("stages") or ())], keys["sources"])
    return top | {"stages": stages} if stages else top


def _parse_yaml(text: str) -> Any:
    if not is_valid(text):
        raise ConfigError("it is not valid UTF-8. Save it as UTF-8.")
    return parse_yaml(text)
