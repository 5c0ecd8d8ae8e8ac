"""The order in which a config's transforms run, among those that the loader adds."""

import collections
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.named_classes import stored_name
from jax_pretrain_data._src.core.random import make_key
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.transforms.base import BatchTransform
from jax_pretrain_data._src.transforms.grain_map import GrainMap

# Release 1's name for `GrainMap`. Like the names of the other classes, it decides random choices.
_GRAIN_MAP_SALT = "ForeignTransform"


class Listed(NamedTuple):
    number: int  # in the config's `transforms`
    name: str
    transform: BatchTransform
    salt: np.uint64


def in_running_order(settings: Settings) -> list[Listed]:
    listed: list[Listed] = []
    seen = collections.Counter[str]()
    for number, given in enumerate(settings.transforms):
        is_declared = isinstance(given, BatchTransform)
        # Salted by kind, not place, so that adding another kind of transform changes no random choice.
        kind = stored_name(given) if is_declared else _GRAIN_MAP_SALT
        transform = given if is_declared else GrainMap(transform=given)
        if transform.objective and any(one.transform.objective for one in listed):
            raise ConfigError(
                f"transforms.{number}.kind: an earlier transform makes the targets already. "
                "Keep one of the two."
            )
        place = len(listed) - 1 if listed and listed[-1].transform._waits_for(transform) else len(listed)
        listed.insert(place, Listed(number, type(given).__name__, transform, make_key(kind, seen[kind])))
        seen[kind] += 1
    return listed
