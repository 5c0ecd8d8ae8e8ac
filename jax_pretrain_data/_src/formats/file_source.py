"""The base of sources that are files of numbered records, with the keys that select and shuffle them."""

import abc
import dataclasses
import fractions
import functools
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError, run_error
from jax_pretrain_data._src.core.options import LOCATION, Count, Fraction, Paths, Positive, Size
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.listing import Listing
from jax_pretrain_data._src.corpus.records import Collection, Records
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.derived import Artifact
from jax_pretrain_data._src.packing.artifacts import SourceArtifacts, StageLengths
from jax_pretrain_data._src.packing.choosing import ChoosingSource
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.plain import PlainRows
from jax_pretrain_data._src.packing.rows import Rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileSource(ChoosingSource):
    """Files of records. As a Grain source it gives each record as a dict.

    Attributes:
        path: A file, a folder, a glob, a `.list` file, or a list of these.
        records: `[start, stop]`, to use only those records. It is clipped at the end.
        fraction: The same, as shares of the record count.
        shuffle_window: How many records are mixed at once, for storage that is slow to read at random.
        shuffle_lanes: Into how many lanes that window is divided. Each feeds its own slice of the batch.
    """

    path: Paths = dataclasses.field(metadata=LOCATION)
    records: tuple[Count, Count] | None = None
    fraction: tuple[Fraction, Fraction] | None = None
    shuffle_window: Positive | None = None
    shuffle_lanes: Size = 1

    def _validate(self) -> None:
        super()._validate()
        if self.records and self.fraction:
            raise ConfigError("records: it selects records as `fraction` does. Keep one of the two.")
        for key, split in (("records", self.records), ("fraction", self.fraction)):
            if split and split[0] >= split[1]:
                raise ConfigError(f"{key}: {list(split)} selects nothing. Give [start, stop], start first.")

    @abc.abstractmethod
    def _listing(self, context: Context) -> Listing:
        """Lists the files. What it opens are the records in their stored form."""

    def _open(self, context: Context, packing: PackingKeys | None) -> Rows:
        records = self._listing(context).open()
        if not isinstance(records, Records):
            raise packing_required(context)
        return PlainRows(*self._choose(records, self._select(records, context), context), context)

    def _artifacts(
        self, context: Context, packing: PackingKeys | None, lengths: StageLengths
    ) -> list[Artifact]:
        return self._artifacts_of(self._listing(context)).of_records()

    def _artifacts_of(self, listing: Listing) -> SourceArtifacts:
        self._check_sample(listing.context)
        return SourceArtifacts(
            listing, functools.partial(self._select, context=listing.context), self._choice()
        )

    def _select(self, collection: Collection, context: Context) -> Selection:
        selected = range(len(collection))
        if self.records:
            selected = selected[self.records[0] : self.records[1]]
        elif self.fraction:
            # In decimal, as written, so that 0.29 of 100 is 29.
            start, stop = (int(fractions.Fraction(str(share)) * len(selected)) for share in self.fraction)
            selected = selected[start:stop]
        if not len(collection):
            raise DataError(f"{self.path}: source {context.name!r} is empty. Give it records, or remove it.")
        if not selected:
            key = "records" if self.records else "fraction"
            raise ConfigError(
                f"{key}: {list(getattr(self, key))} selects none of the {len(collection):,} records of "
                f"source {context.name!r}. Widen it."
            )
        window = self.shuffle_window or collection.default_window
        if window is None and self.shuffle_lanes > 1:
            window = len(selected)
        return Selection(selected, window, self.shuffle_lanes)

    @functools.cached_property
    def _standalone(self) -> tuple[Records | Documents, range]:
        context = self._own_context(Context())
        self._refuse_exclude_without_rows()
        with context.checks.active():
            stored = self._listing(context).open()
            collection, selection = self._choose(stored, self._select(stored, context), context)
        return collection, selection.records

    def __len__(self) -> int:
        return len(self._standalone[1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        collection, selected = self._standalone
        number = np.array([selected[index]])
        if isinstance(collection, Records):
            (record,) = collection.read(number)
            if isinstance(record, BadContent):
                raise DataError(f"{collection.locate(selected[index])}: {record}")
            return dict(record)
        tokens = collection.read(collection.whole(number))
        columns = {"input_ids": tokens.ids.astype(np.int32)}
        columns |= {} if tokens.labels is None else {"labels": tokens.labels.copy()}
        columns |= {name: values.copy() for name, values in tokens.per_token.items()}
        return columns | {name: values[0] for name, values in tokens.per_piece.items()}


def packing_required(context: Context) -> ConfigError:
    return run_error(
        f"packing: source {context.name!r} holds sequences of any length, so this key is required. "
        "For example: packing: {method: concat, length: 2048}"
    )
