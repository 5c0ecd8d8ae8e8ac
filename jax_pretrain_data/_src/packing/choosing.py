"""The keys that choose among a source's records."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

from jax_pretrain_data._src.data import exclude_lists
from jax_pretrain_data._src.data.context import Context
from jax_pretrain_data._src.data.documents import Documents
from jax_pretrain_data._src.data.records import Records
from jax_pretrain_data._src.data.selecting import conditions
from jax_pretrain_data._src.data.selecting.choice import Choice, Lengths
from jax_pretrain_data._src.data.selecting.excluding import excluding
from jax_pretrain_data._src.data.selecting.kept import Kept
from jax_pretrain_data._src.data.selecting.selected import Check, selected
from jax_pretrain_data._src.data.selection import Selection
from jax_pretrain_data._src.errors import ConfigError, quoted
from jax_pretrain_data._src.options import LOCATION, OPAQUE, Fraction
from jax_pretrain_data._src.packing.source import Source


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChoosingSource(Source):
    """`docs/selecting.md` describes these keys.

    Attributes:
        sample: `[start, stop]`, as shares of a fixed hash of each record's place.
        where: Stored columns, mapped to a value, a list of values, `{min, max}` or `{not: ...}`.
        lengths: `{min, max}` in tokens.
        exclude: A list of `{file, record}`, or a JSON Lines file of them. They are blanked, and no row moves.
    """

    sample: tuple[Fraction, Fraction] | None = None
    where: Mapping[str, Any] | None = dataclasses.field(default=None, metadata=OPAQUE)
    lengths: Lengths | None = None
    exclude: str | os.PathLike[str] | Sequence[Mapping[str, Any]] | None = dataclasses.field(
        default=None, repr=False, metadata=LOCATION | OPAQUE
    )

    _records_can_move: ClassVar[bool] = True  # whether an edit can give a record another number

    def _validate(self) -> None:
        super()._validate()
        if self.sample and self.sample[0] >= self.sample[1]:
            raise ConfigError(
                f"sample: {list(self.sample)} selects nothing. Give [start, stop], start first."
            )
        if self.where is not None:
            if not isinstance(self.where, Mapping) or not all(
                name and isinstance(name, str) for name in self.where
            ):
                raise ConfigError(
                    f"where: got {quoted(self.where)}, but it must map the names of columns to conditions. "
                    "For example: where: {score: {min: 3}}"
                )
            object.__setattr__(self, "where", conditions.plain(self.where) or None)
            self._choice()  # It refuses malformed conditions.
        if self.exclude is not None:
            object.__setattr__(self, "exclude", exclude_lists.checked(self.exclude))

    def _choice(self) -> Choice:
        return Choice(self.sample, self.where, self.lengths, getattr(self, "columns", None))

    def _choose(
        self, stored: Records | Documents, selection: Selection, context: Context, check: Check | None = None
    ) -> tuple[Any, Selection]:
        """What is left of the `selection` of `stored`: records of records, and documents of documents."""
        chosen = stored
        if self.exclude:
            given = cast(exclude_lists.Given, self.exclude)
            origins = stored.origins.as_traced
            excluded = context.exclude_lists.records(given, origins, context.name, context.cache)
            chosen = excluding(chosen, excluded) if len(excluded) else chosen
        if (choice := self._choice()).applies_to(stored):
            chosen = selected(chosen, Kept(stored, selection.records, choice, context), check)
            selection = selection.narrowed_to(len(chosen))
        return chosen, selection

    def _refuse_exclude_without_rows(self) -> None:
        if self.exclude:
            raise ConfigError(
                "exclude: it blanks a record within its row, and a source on its own gives whole records. "
                "Read it with a Loader, or with Packing.rows."
            )
