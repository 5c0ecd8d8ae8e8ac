"""The result of tokenising: `RecordTokens` for one record, and `Encoded` for many, joined in flat arrays."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.checks import Check
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.core.spec import IGNORE, fill_of

Span = tuple[int, int]  # a range of characters in a text

_NOTHING: Mapping[str, np.ndarray] = MappingProxyType({})


class RecordTokens(NamedTuple):
    """The tokens of one record. Its first four fields mean what they do in `Encoded`."""

    ids: np.ndarray
    labels: np.ndarray | None = None
    per_token: Mapping[str, np.ndarray] = _NOTHING
    per_record: Mapping[str, np.ndarray] = _NOTHING
    images: Sequence[tuple[int, int]] = ()  # the range of each image's tokens, while it has one placeholder


class Encoded(NamedTuple):
    """The tokens of some records, joined."""

    lengths: np.ndarray  # int64 for each record; 0 for a bad one
    ids: np.ndarray  # int32
    labels: np.ndarray | None = None  # int32, unshifted, IGNORE where not trained; None trains all
    bad: Mapping[int, BadContent] = MappingProxyType({})  # by the record's place
    are_documents: bool = False  # whether all are text between the tokenizer's `document_ends`
    per_token: Mapping[str, np.ndarray] = _NOTHING  # kept columns, and the `TOKEN_FIELDS` that a record has
    per_record: Mapping[str, np.ndarray] = _NOTHING  # likewise, with a value for each record
    first_bare: int | None = None  # the place of the first record of stored ids without labels or a mask
    # The first good record that each check objects to, by its place, and the problem.
    findings: Mapping[Check, tuple[int, str]] = MappingProxyType({})
    # The type and offset of each column that decides the ids and labels, if their file has them as they are.
    in_file: Mapping[str, tuple[str, int]] | None = None

    def token_field(self, name: str) -> np.ndarray:
        """A per-token field, filled with its default if no record has it."""
        stored = self.per_token.get(name)
        return np.full_like(self.ids, fill_of(name)) if stored is None else stored

    def record_field(self, name: str) -> np.ndarray:
        """A per-record field, filled with its default if no record has it."""
        stored = self.per_record.get(name)
        return np.full(len(self.lengths), fill_of(name), np.int32) if stored is None else stored

    def spread(self, places: Sequence[int], count: int) -> "Encoded":
        """Puts these records at `places` among `count` records, of which the others are empty."""

        def spread(values: np.ndarray) -> np.ndarray:
            out = np.zeros(count, values.dtype)
            out[np.array(places, np.int64)] = values
            return out

        return self._replace(
            lengths=spread(self.lengths),
            bad={places[place]: problem for place, problem in self.bad.items()},
            per_record={name: spread(values) for name, values in self.per_record.items()},
            first_bare=None if self.first_bare is None else places[self.first_bare],
            findings={check: (places[place], problem) for check, (place, problem) in self.findings.items()},
        )

    @property
    def has_own_targets(self) -> bool:
        """Whether a label is another token than its id, as it is under a mask."""
        return self.labels is not None and bool(((self.labels != IGNORE) & (self.labels != self.ids)).any())
