"""The `vocab_size` key, and the checks that a run makes of its ids and labels, whatever their format.

A model does not notice an id beyond its vocabulary: JAX clamps the index, or fills in NaN.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import DataError, run_error
from jax_pretrain_data._src.core.options import Options
from jax_pretrain_data._src.core.spec import FOLLOWING, LABELS, Batch
from jax_pretrain_data._src.corpus.documents import Tokens
from jax_pretrain_data._src.corpus.shards import Location
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.order.stream import Drawn, Stream
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.packing.rows import Picks, Rows
from jax_pretrain_data._src.text.stored_ids import UNLABELLED, check_labels
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer
from jax_pretrain_data._src.transforms import MaskTokens, NextToken, SequenceLayout, TokenizeText

_NO_LIMIT = 2**31
# The keys whose ids we put into rows. Those that describe stored ids, such as `ends_with`, make no room:
# they are beyond the tokenizer's when the data is another tokenizer's.
_ID_KEYS = ("bos_id", "eos_id", "pad_id", "mask_id", "prefix", "suffix", "middle")
_RECORDS_AT_ONCE = 1024


def vocab_size_of(run: Run) -> int | None:
    """The run's key, or else its tokenizer's size with room for the ids that the config names."""
    settings = run.settings
    named = dict(_named_ids(settings, ""))
    if settings.vocab_size:
        for key, token in named.items():
            if token >= settings.vocab_size:
                raise run_error(
                    f"vocab_size: it is {settings.vocab_size}, but {key} can put the id {token} into rows. "
                    "Change one of the two."
                )
        return settings.vocab_size
    encoders = {rows.context.encoder for rows in run.sources if rows.context.encoder}
    if not encoders:
        return None
    own = [
        item.tokenizer for item in settings.transforms if isinstance(item, TokenizeText) and item.tokenizer
    ]
    encoders.update(load_tokenizer(tokenizer, run.context.files) for tokenizer in own)
    return max([*(encoder.vocab_size for encoder in encoders), *(token + 1 for token in named.values())])


def _named_ids(options: Options, prefix: str) -> Iterator[tuple[str, int]]:
    """Each key at any depth that names an id, with that id."""
    if isinstance(options, MaskTokens) and options.vocab_size:
        yield f"{prefix}vocab_size", options.vocab_size - 1
    for key, value in options._keys().items():
        if key in _ID_KEYS and isinstance(value, int):
            yield prefix + key, value
        inner: dict[str, Any] = {key: value}
        if key in ("sources", "transforms", "preprocess") and isinstance(value, dict | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            inner = {f"{key}.{name}": item for name, item in items}
        for name, item in inner.items():
            if isinstance(item, Options):
                yield from _named_ids(item, f"{prefix}{name}.")


class IdChecks:
    """Refuses ids that reach `vocab_size`, and labels that `next_token` would shift a second time.

    Making one refuses what the token caches know of. The rest shows in the batches.
    """

    def __init__(self, run: Run, sources: Sequence[Rows], stream: Stream) -> None:
        self._sources, self._stream, self._is_causal = sources, stream, run.context.objective == "causal"
        size = vocab_size_of(run) or _NO_LIMIT
        self._sizes = np.array([rows.context.vocab_size or size for rows in sources])
        self._smallest = int(self._sizes.min())
        for rows, own in zip(run.sources, self._sizes.tolist(), strict=True):
            if isinstance(rows, PackedRows):
                _check_token_cache(rows, own)

    def check_rows(self, batch: Batch, drawn: Drawn, largest: Sequence[int | None]) -> None:
        """`largest` has what each reader of the batch returned."""
        if self._is_causal and "labels" in batch and "labels" in _id_fields(batch):
            self._check_unpacked_labels(batch, drawn)
        if self._smallest == _NO_LIMIT or all(
            token is not None and token < self._smallest for token in largest
        ):
            return
        sizes = self._sizes[drawn.sources]
        if found := _first_beyond(batch, sizes):
            field, slot, place, token = found
            raise _beyond(f"{self._locate(drawn, slot, field, place)}: it holds", token, sizes[slot])

    def _check_unpacked_labels(self, batch: Batch, drawn: Drawn) -> None:
        ids = batch["input_ids"]
        labels = np.where(batch.get("segment_ids", 1) > 0, batch["labels"], ids)
        differs = ((labels >= 0) & (labels != ids)).reshape(len(ids), -1)
        for slot in np.flatnonzero(differs.any(axis=1)).tolist():
            locate = functools.partial(self._locate, drawn, slot, "labels")
            checks = self._sources[drawn.sources[slot]].context.checks
            check_labels(ids[slot].ravel(), labels[slot].ravel(), np.array([ids[slot].size]), locate, checks)

    def _locate(self, drawn: Drawn, slot: int, field: str, place: int) -> Location:
        source = drawn.sources[slot]
        picks = dict(self._stream.picks(drawn))[source]
        pick = Picks(*(column[picks.slots == slot] for column in picks))
        span = self._sources[source].span_at(pick, field, place)
        return Location(span.file, span.record)

    def after(self, transform: object, subject: str) -> Callable[[Batch], None] | None:
        """The check of a transform's result, unless it cannot fail. Its error begins with `subject`."""
        size = int(self._sizes.max())
        if size == _NO_LIMIT or type(transform) in (NextToken, SequenceLayout):
            return None

        def check(batch: Batch) -> None:
            if found := _first_beyond(batch, size):
                raise _beyond(f"{subject} gave", found[-1], size)

        return check


def _id_fields(batch: Batch) -> list[str]:
    """Labels and targets of another shape than the ids are something else, such as classes."""
    if "input_ids" not in batch:
        return []
    names = [name for name in batch if name.endswith("input_ids")]
    for name in ("targets", "labels"):
        if name in batch and batch[name].shape == batch["input_ids"].shape:
            names.append(name)
    names += filter(batch.__contains__, (LABELS, FOLLOWING, "neighbor_tokens"))
    return [name for name in names if batch[name].dtype.kind in "iu" and batch[name].size]


def _first_beyond(batch: Batch, sizes: np.ndarray | int) -> tuple[str, int, int, int] | None:
    """The field, row, place and value of an id that reaches its row's size."""
    for field in _id_fields(batch):
        rows = batch[field].reshape(len(batch[field]), -1)
        if (reaches := rows.max(axis=1) >= sizes).any():
            slot = int(reaches.argmax())
            return field, slot, int(rows[slot].argmax()), int(rows[slot].max())
    return None


def _beyond(subject: str, token: int, size: int) -> DataError:
    return DataError(
        f"{subject} the id {token}, but `vocab_size` is {size}, so it is damaged or another tokenizer's. "
        "Check `tokenizer`, whose size is the default. If the model has more ids, set `vocab_size` to their "
        "number."
    )


def _check_token_cache(rows: PackedRows, size: int) -> None:
    """A shard's summary says whether it holds a fault, so the shard is read only to name the record."""
    documents, checks = rows.documents, rows.context.checks
    if not isinstance(stored := documents.stored, ShardDocuments):
        return
    checks_labels = rows.context.objective == "causal" and not checks.allows("shifted_labels")
    has_labels = any(shard.summary.layout.has_labels for shard in stored.shards)
    for number, shard in enumerate(stored.shards):
        layout = shard.summary.layout
        if has_labels and not (layout.has_labels or layout.holds_documents):
            checks.report("missing_columns", f"{shard.file.path}: {UNLABELLED}")
        if checks_labels and layout.has_own_targets:
            for records, tokens in _scan(stored, number):
                locate = functools.partial(_locate_among, stored, records)
                check_labels(tokens.ids, tokens.labels, tokens.bounds[1:], locate, checks)
        if shard.summary.largest_id >= size and not documents.spec.has_excluded_records:
            for record, token in _records_beyond(stored, number, size):
                chosen = documents.numbers_of(np.array([record])).tolist()
                if chosen and chosen[0] in rows.plan.selection.records:
                    raise _beyond(f"{stored.locate(record)}: it holds", token, size)


def _records_beyond(documents: ShardDocuments, shard: int, size: int) -> Iterator[tuple[int, int]]:
    """Each record of a shard that holds an id or label of `size` or more, with the first such."""
    for records, tokens in _scan(documents, shard):
        values = tokens.ids if tokens.labels is None else np.maximum(tokens.ids, tokens.labels)
        places = np.flatnonzero(values >= size)
        holders, firsts = np.unique(tokens.bounds[1:].searchsorted(places, "right"), return_index=True)
        yield from zip(records[holders].tolist(), values[places[firsts]].tolist(), strict=True)


def _locate_among(documents: ShardDocuments, records: np.ndarray, place: int) -> Location:
    return documents.locate(int(records[place]))


def _scan(documents: ShardDocuments, shard: int) -> Iterator[tuple[np.ndarray, Tokens]]:
    start, stop = documents.parts.bounds[shard : shard + 2].tolist()
    for first in range(start, stop, _RECORDS_AT_ONCE):
        records = np.arange(first, min(first + _RECORDS_AT_ONCE, stop))
        yield records, documents.read(documents.whole(records))
