"""The base of every settings object: a frozen dataclass that checks itself when it is made."""

import contextlib
import dataclasses
import fractions
import functools
import os
import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import pydantic
from pydantic_core import core_schema

from jax_pretrain_data._src.core.errors import ConfigError, quoted, suggest

# The upper bounds keep index arithmetic inside int64, and token ids inside int32.
Count = Annotated[int, pydantic.Field(ge=0, lt=2**53)]
Positive = Annotated[int, pydantic.Field(gt=0, lt=2**53)]
Size = Annotated[int, pydantic.Field(gt=0, le=2**24)]
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**64)]
TokenId = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Share = Annotated[float, pydantic.Field(ge=0, lt=1)]
VocabSize = Annotated[int, pydantic.Field(gt=0, le=2**31)]
# A list or a `pathlib.Path` is accepted wherever a tuple or a string is.
Paths = str | os.PathLike[str] | tuple[str | os.PathLike[str], ...]

_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
COUNT_PATTERN = r"([0-9]{1,20}(?:\.[0-9]{1,20})?(?:[eE]\+?[0-9]{1,2})?) ?([KMBT]?)"


def _written_count(value: Any) -> Any:
    """A count from its short spellings.

    >>> _written_count("1.5B"), _written_count(3e11)
    (1500000000, 300000000000)
    """
    if not isinstance(value, str | float):
        return value
    parts = re.fullmatch(COUNT_PATTERN, str(value))
    if not parts or (count := fractions.Fraction(parts[1]) * _SUFFIXES[parts[2]]).denominator != 1:
        raise ValueError("a whole number, such as 300000, 3e11 or 300B (with K, M, B or T)")
    return int(count)


WRITTEN_COUNT = pydantic.BeforeValidator(_written_count)

# Field metadata: a state does not hold the value. It decides no row, or does so through the run's history.
NOT_IN_STATE = {"not_in_state": True}
# Field metadata: the value says where data is, not what it is, so it may change on resume.
LOCATION = {"location": True}
# Field metadata: the value is the user's own object, which is neither checked nor copied.
OPAQUE = {"opaque": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Checks each field against its annotation, then calls `_validate` for the remaining rules.

    A `ConfigError` raised here starts with the field's name, so that callers can prefix its parents.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not field.default and not field.metadata.get("opaque"):
                object.__setattr__(self, field.name, _checked(type(self), field, value))
        self._validate()

    def _validate(self) -> None:
        """Rules that an annotation cannot state."""

    @classmethod
    def _from_mapping(cls, keys: Mapping[Any, Any]) -> Self:
        fields = {field.name: field for field in dataclasses.fields(cls)}
        for key in keys:
            if key not in fields:
                shown = key if isinstance(key, str) and key.isidentifier() else quoted(key)
                raise ConfigError(f"{shown}: unknown key. {suggest(key, fields)}")
        for name, field in fields.items():
            if name not in keys and field.default is field.default_factory is dataclasses.MISSING:
                raise ConfigError(f"{name}: this key is required. Add it.")
        return cls(**keys)

    def _fingerprint(self) -> dict[str, Any]:
        """The settings that decide rows. Defaults are left out, so a new option breaks no saved state."""
        return {
            field.name: value._fingerprint() if isinstance(value, Options) else value
            for field in dataclasses.fields(self)
            if not field.metadata.keys() & {*LOCATION, *NOT_IN_STATE}
            and (value := getattr(self, field.name)) != field.default
        }

    def _keys(self) -> dict[str, Any]:
        """The keywords that would make this object again."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __getstate__(self) -> dict[str, Any]:
        return self._keys()  # Whatever was opened and cached on the object is opened again after unpickling.

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        def convert(value: Any) -> Options:
            if isinstance(value, cls):
                return value
            if isinstance(value, Mapping):
                return cls._from_mapping(value)
            raise ValueError(f"a mapping or a {cls.__name__} object")

        return core_schema.no_info_plain_validator_function(convert)


@functools.cache
def _annotations(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls, include_extras=True)


@functools.cache
def _validator(cls: type, name: str) -> pydantic.TypeAdapter[Any]:
    config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
    annotation = _annotations(cls)[name]
    return pydantic.TypeAdapter(annotation, config=None if dataclasses.is_dataclass(annotation) else config)


def _plain(value: Any, depth: int = 3) -> Any:
    """The spellings that strict validation would refuse, though they mean the same."""
    if type(value) in (list, tuple) and depth:
        return tuple(_plain(item, depth - 1) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _checked(cls: type, field: dataclasses.Field[Any], value: Any) -> Any:
    try:
        return _validator(cls, field.name).validate_python(_plain(value))
    except pydantic.ValidationError as failure:
        errors = failure.errors()
    with contextlib.suppress(pydantic.ValidationError):  # Other people's classes may ask for lists.
        return _validator(cls, field.name).validate_python(value)
    first = errors[0]
    # For a union, pydantic lists the member that it tried among the keys.
    keys = [part for part in first["loc"] if isinstance(part, int) or (type(value) is dict and part in value)]
    key = ".".join(map(str, [field.name, *keys]))
    if isinstance(nested := first.get("ctx", {}).get("error"), ConfigError):
        raise ConfigError(f"{key}.{nested}")
    rules = dict.fromkeys(_rule(error["msg"]) for error in errors if len(error["loc"]) == len(first["loc"]))
    got = quoted(first["input"]) if field.repr else f"a {type(first['input']).__name__}"
    raise ConfigError(f"{key}: got {got}, but it must be {' or '.join(rules)}.")


def _rule(message: str) -> str:
    for start in ("Input should be ", "Value error, "):
        if message.startswith(start):
            return (
                message.removeprefix(start).replace("a valid tuple", "a list").replace("a valid ", "of type ")
            )
    return "a list with more items" if message == "Field required" else f"well formed ({message})"
