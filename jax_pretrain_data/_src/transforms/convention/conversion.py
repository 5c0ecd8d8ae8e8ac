"""The form in which each convention is written."""

from collections.abc import Callable
from typing import NamedTuple

from jax_pretrain_data._src.core.spec import Batch, Field


class Conversion(NamedTuple):
    renamed: dict[str, str]  # their name for each of our fields, if rows have it
    made: dict[str, Field]
    make: Callable[[Batch], Batch]
    replaced: tuple[str, ...] = ()  # further fields of ours that those stand in for
    shared: tuple[str, ...] = ()  # fields of ours that they know by the same name, which `strict` keeps
    spared: tuple[str, ...] = ()  # token fields that nothing stands in for, which stay unless `strict`
