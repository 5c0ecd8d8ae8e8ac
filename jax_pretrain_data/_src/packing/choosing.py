"""The keys that choose among a source's records."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.core.options import LOCATION, NOT_IN_STATE, OPAQUE, Fraction, Share
from jax_pretrain_data._src.corpus import exclude_lists
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.records import Records
from jax_pretrain_data._src.corpus.selecting import conditions
from jax_pretrain_data._src.corpus.selecting.choice import Choice, Lengths
from jax_pretrain_data._src.corpus.selecting.subset import choose
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.packing.source import Source


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChoosingSource(Source):
    """`docs/selecting.md` describes these keys.

    Attributes:
        holdout: The share of its records that is never trained on, in place of the run's.
        sample: `[start, stop]`, as shares of a fixed hash of each record's place.
        where: Stored columns, mapped to a value, a list of values, `{min, max}` or `{not: ...}`.
        lengths: `{min, max}` in tokens.
        exclude: A list of `{file, record}`, or a JSON Lines file of them. They are blanked, and no row moves.
    """

    # A state holds the share that is in force, whether the run or the source gave it.
    holdout: Share | None = dataclasses.field(default=None, metadata=NOT_IN_STATE)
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

    def _own_context(self, context: Context) -> Context:
        context = super()._own_context(context)
        holdout = context.holdout if self.holdout is None else self.holdout
        return dataclasses.replace(context, holdout=holdout, scans_records=bool(holdout or self.where))

    def _choice(self) -> Choice:
        return Choice(self.sample, self.where, self.lengths, getattr(self, "columns", None))

    def _choose(
        self, stored: Records | Documents, selection: Selection, context: Context
    ) -> tuple[Any, Selection]:
        """What is left of the `selection` of `stored`: records of records, and documents of documents."""
        self._check_sample(context)
        exclude = cast(exclude_lists.Given | None, self.exclude)
        return choose(stored, selection, self._choice(), exclude, context)

    def _check_sample(self, context: Context) -> None:
        if self.sample and self.sample[0] > 0 and self._records_can_move:
            context.checks.report(
                "split_by_place",
                f"`sample: {list(self.sample)}` splits records by their place, so any edit of a file draws "
                "the split again, and copies of a text fall on both sides. For a new run, use `holdout`. A "
                "model that was trained on the other share must keep `sample`, or it would be tested on its "
                "training data.",
            )

    def _refuse_exclude_without_rows(self) -> None:
        if self.exclude:
            raise ConfigError(
                "exclude: it blanks a record within its row, and a source on its own gives whole records. "
                "Read it with a Loader, or with Packing.rows."
            )
