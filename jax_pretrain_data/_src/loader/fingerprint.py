"""What decides a run's rows, as JSON values that hold no path or secret."""

import functools
import json
from typing import Any

from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.random import ORDER_VERSION
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.sources.source import Source


def as_json(value: dict[str, Any]) -> dict[str, Any]:
    """A copy, as it would come back from a file."""
    return json.loads(json.dumps(value))


class Fingerprint:
    """States hold it, hosts compare it, and a pickled loader checks its sources against it."""

    def __init__(self, settings: Settings, context: Context, rows: dict[str, Rows]) -> None:
        self._settings, self._encoder, self._rows = settings, context.encoder, rows
        self._is_validation = context.is_validation
        self._sources: dict[str, dict[str, Any]] = {}

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        settings, encoder = self._settings, self._encoder
        return as_json(
            {
                "seed": settings.seed,
                "shuffle": settings.shuffle,
                "order_version": ORDER_VERSION,
                "tokenizer": encoder and encoder.identity,
                "packing": settings.packing and settings.packing._fingerprint(),
            }
            | settings.reading.keys_set
            | ({"shrink_to": settings.shrink_to} if settings.shrink_to else {})
            | ({"validation": True} if self._is_validation else {})
        )

    def source(self, name: str) -> dict[str, Any]:
        """A source's options, a hash of samples of its data, and counts that show an edit elsewhere."""
        if name not in self._sources:
            source, rows = self._settings.sources[name], self._rows[name]
            options = source._options_in_state(rows) if isinstance(source, Source) else {}
            # Of sources that come one after another, the history holds the names and not the sizes.
            is_chained = self._settings.weights is None and not self._settings.shuffle
            if is_chained and (repeat := self._settings.repeats[name]) != 1:
                options["repeat"] = repeat
            if rows.context.holdout:
                options["holdout"] = rows.context.holdout
            if _is_ordered_by_raw_columns(rows):
                options["raw_columns"] = "named by a transform"
            described = {"options": options, "data": rows.identity, "counts": rows.counts}
            content = rows.content_hash
            self._sources[name] = as_json(described | ({"content": content} if content else {}))
        return self._sources[name]

    def sources(self) -> dict[str, dict[str, Any]]:
        return {name: self.source(name) for name in self._rows}

    def check_copy(self, original_sources: dict[str, dict[str, Any]]) -> None:
        """A copy of a loader opens its sources again, and they may have changed meanwhile."""
        for name, original in original_sources.items():
            if self.source(name) != original:
                raise DataError(
                    f"Source {name!r} has changed since its loader was pickled, so this copy would give "
                    "other batches. Put the original files back, or make the loader again."
                )


def _is_ordered_by_raw_columns(rows: Rows) -> bool:
    """Whether a shuffle window follows the stored files, only because a transform has them read again."""
    if not isinstance(rows, PackedRows) or not rows.plan.selection.window:
        return False
    stored = rows.documents.stored
    follows_files = stored.blocks is not None or stored.default_window is not None
    return follows_files and stored.spec.has_records and not stored.spec.attachments
