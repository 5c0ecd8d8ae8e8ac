"""Applies `exclude`, and then the keys that keep some of a source's records."""

from typing import Any

import numpy as np

from jax_pretrain_data._src.data.context import Context
from jax_pretrain_data._src.data.documents import Documents
from jax_pretrain_data._src.data.exclude_lists import Given
from jax_pretrain_data._src.data.records import Records
from jax_pretrain_data._src.data.selecting.choice import Choice
from jax_pretrain_data._src.data.selecting.excluding import excluding
from jax_pretrain_data._src.data.selecting.holdout import NoneHeldOut
from jax_pretrain_data._src.data.selecting.kept import Kept
from jax_pretrain_data._src.data.selecting.selected import Check, selected
from jax_pretrain_data._src.data.selection import Selection


def choose(
    stored: Records | Documents,
    selection: Selection,
    choice: Choice,
    exclude: Given | None,
    context: Context,
    check: Check | None = None,
) -> tuple[Any, Selection]:
    """What is left of the `selection` of `stored`: records of records, and documents of documents."""
    if context.is_validation and not context.holdout:
        raise NoneHeldOut
    excluded = stored.withheld
    if exclude:
        listed = context.exclude_lists.records(exclude, stored, context.name, context.cache)
        excluded = np.union1d(excluded, listed) if len(excluded) else listed
    chosen = excluding(stored, excluded) if len(excluded) else stored
    if not choice.applies_to(stored, context):
        return chosen, selection
    kept = Kept(stored, selection.records, choice, context)
    if not kept.counts.any():
        raise NoneHeldOut
    chosen = selected(chosen, kept, check)
    return chosen, selection.narrowed_to(len(chosen))
