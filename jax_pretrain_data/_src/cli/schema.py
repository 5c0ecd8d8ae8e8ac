"""The JSON Schema of a config, made from the annotations and docstrings of the classes that check one.

It is in draft 7, which editors support best. Rules between keys are left to those classes.
"""

import argparse
import dataclasses
import inspect
import json
import os
import re
import types
import typing
from typing import Any, Literal

import pydantic
from rich.console import Console

from jax_pretrain_data._src import formats, transforms
from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.named_classes import classes
from jax_pretrain_data._src.core.options import COUNT_PATTERN, WRITTEN_COUNT, Options
from jax_pretrain_data._src.corpus.preprocess import RecordTransform
from jax_pretrain_data._src.corpus.selecting.filters import Lengths
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.loader.settings import MicroBatch, Settings
from jax_pretrain_data._src.order.schedule import Stage
from jax_pretrain_data._src.sources.keys import Packing
from jax_pretrain_data._src.storage.settings import Storage
from jax_pretrain_data._src.text.options import ImageTokens, Tokenizer
from jax_pretrain_data._src.transforms.base import BatchTransform

Schema = dict[str, Any]


def summary(cls: type) -> str:
    """A class's docstring on one line, without its keys and examples."""
    return " ".join(re.split("Attributes:|>>>", cls.__doc__ or "")[0].split())


def descriptions(cls: type, heading: str = "Attributes:") -> dict[str, str]:
    """What each key means, from under that heading in the docstring of the class, or else of a base."""
    found: dict[str, str] = {}
    for base in cls.__mro__:
        section = inspect.cleandoc(base.__doc__ or "").partition(heading)[2]
        for key, text in re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE):
            found.setdefault(key, " ".join(text.split()))
    return found


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


_NESTED = (Stage, Packing, Tokenizer, ImageTokens, MicroBatch, Storage, Lengths, formats.MegatronBlend)
_IMPORT_PATH = {"type": "string", "pattern": r"\.", "description": "The import path of your own class."}
_CONDITION = {"min": {}, "max": {}, "not": _ref("condition"), "absent": {"type": "boolean"}}
# The keys whose annotations do not say what YAML may hold.
_BY_HAND: dict[str, Schema] = {
    "sources": {"type": "object", "minProperties": 1, "additionalProperties": _ref("source")},
    "stages": {"type": ["array", "null"], "items": _ref("Stage")},
    "transforms": {"type": ["array", "null"], "items": _ref("BatchTransform")},
    "preprocess": {"type": ["array", "null"], "items": _ref("RecordTransform")},
    "allow": {"anyOf": [{"type": ["array", "null"], "items": _ref("check")}, _ref("check")]},
    "where": {"type": ["object", "null"], "additionalProperties": _ref("condition")},
    "exclude": {"type": ["string", "array", "null"], "items": {"required": ["file", "record"]}},
    "chat_template_kwargs": {"type": ["object", "null"]},
}


def _values(annotation: Any) -> Schema:
    """What YAML may hold for a key with this annotation."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_values(member) for member in arguments if member != os.PathLike[str]]}
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is tuple:  # Those of a fixed size have items of one type too.
        sizes = {} if ... in arguments else {"minItems": len(arguments), "maxItems": len(arguments)}
        return {"type": "array", "items": _values(arguments[0]), **sizes}
    if annotation in _NESTED:
        return {"allOf": [_ref(annotation.__name__)]}  # A description beside a `$ref` would be ignored.
    plain = pydantic.TypeAdapter(annotation).json_schema()
    if WRITTEN_COUNT in arguments:
        return {"anyOf": [plain, {"type": "string", "pattern": f"^{COUNT_PATTERN}$"}]}
    return plain


def _mapping(cls: type[Options]) -> Schema:
    annotations, described = typing.get_type_hints(cls, include_extras=True), descriptions(cls)
    keys, required = {}, []
    for field in dataclasses.fields(cls):
        values = _BY_HAND.get(field.name) or _values(annotations[field.name])
        keys[field.name] = {"description": described.get(field.name, ""), **values}
        if field.default is dataclasses.MISSING:
            required.append(field.name)
        elif field.default is not None:
            keys[field.name]["default"] = field.default
    kind = ["object", "string"] if cls is Tokenizer else "object"
    return {"type": kind, "properties": keys, "required": required, "additionalProperties": False}


def _union(selector: str, mappings: dict[str, Schema], names: list[Schema]) -> Schema:
    """Mappings whose `selector` says which keys they have. As conditions, they get exact messages."""

    def naming(name: Schema) -> Schema:
        return {"type": "object", "required": [selector], "properties": {selector: name}}

    cases = [
        {"if": naming({"const": name}), "then": own | {"properties": {selector: {}, **own["properties"]}}}
        for name, own in mappings.items()
    ]
    return naming({"anyOf": [*names, _IMPORT_PATH]}) | {"allOf": cases}


def _names(ours: dict[str, type[Options]]) -> list[Schema]:
    return [{"const": name, "description": summary(cls)} for name, cls in ours.items()]


def _sources() -> dict[str, Schema]:
    shared = _mapping(Format)["properties"]
    mappings = {name: _mapping(cls) for name, cls in classes(formats).items()}
    for keys in (mapping["properties"] for mapping in mappings.values()):
        keys |= {key: _ref(f"Format/properties/{key}") for key in keys if keys[key] == shared.get(key)}
    source = _union("format", mappings, _names(classes(formats)))
    source["allOf"].append({"if": {"properties": {"format": _IMPORT_PATH}}, "then": _ref("Format")})
    # A list of records is a source too.
    return {"Format": {"properties": shared}, "source": {"if": {"type": "array"}, "else": source}}


def _transforms(base: type[Options]) -> Schema:
    ours = {name: cls for name, cls in classes(transforms).items() if issubclass(cls, base)}
    mappings = {name: _mapping(cls) for name, cls in ours.items()}
    bare = _names({name: cls for name, cls in ours.items() if not mappings[name]["required"]})
    union = _union("kind", mappings, _names(ours))
    return {"if": {"type": "string"}, "then": {"anyOf": [*bare, _IMPORT_PATH]}, "else": union}


def schema() -> Schema:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "description": "A config of jax_pretrain_data.",
        **_mapping(Settings),
        "definitions": {
            **{cls.__name__: _mapping(cls) for cls in _NESTED},
            **{base.__name__: _transforms(base) for base in (BatchTransform, RecordTransform)},
            **_sources(),
            "check": {"enum": list(checks.NAMES)},
            "condition": {"properties": _CONDITION, "additionalProperties": False},
        },
    }


def run(arguments: argparse.Namespace) -> Schema:
    return schema()


def show(result: Schema, console: Console) -> None:
    print(json.dumps(result, indent=1))
