"""The writer, which reads the pieces that a plan names and lays them out as the fields of rows.

It writes the tokens first, then further fields and attachments, and at last blanks excluded records.
"""

import dataclasses
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.random import fold_each
from jax_pretrain_data._src.core.spec import (
    FOLLOWING,
    IGNORE,
    LABELS,
    PER_TOKEN,
    SAME_AS_INPUT,
    SEGMENT_KEYS,
    STANDARD,
    Axis,
    Batch,
    Field,
    Objective,
    Spec,
    is_private,
    standard,
)
from jax_pretrain_data._src.corpus.documents import InPlace, Tokens
from jax_pretrain_data._src.packing import writer_kernels as kernels
from jax_pretrain_data._src.packing.attachments import Attachment, RowContents
from jax_pretrain_data._src.packing.concat import Concat
from jax_pretrain_data._src.packing.plan import Plan, Segments
from jax_pretrain_data._src.packing.rows import Picks, Reader
from jax_pretrain_data._src.packing.unpacked import Unpacked

_NEVER_BLANKED = ("segment_ids", "positions", SEGMENT_KEYS)


class Writer(Reader):
    """Writes the fields of `spec`, and leaves causal targets to `next_token`."""

    masks_excluded_rows = False  # Without `packing` a record is a row, so an excluded one is a false row.

    def __init__(
        self, plan: Plan, pad_id: int, attachments: tuple[Attachment, ...], members: int = 1
    ) -> None:
        self.plan, self.pad_id, self.attachments = plan, pad_id, attachments
        self.built = np.zeros((members, 2), np.int64)  # the rows and tokens of each source so far
        documents, context = plan.documents, plan.context
        self._labels_are_targets = (
            documents.spec.has_own_targets and context.in_loader and context.objective != "causal"
        )
        fields = {"input_ids": PER_TOKEN._replace(fill=pad_id)}
        fields |= standard("segment_ids", "positions", FOLLOWING) | _further_fields(plan)
        if context.objective == "masked":
            fields |= standard(SEGMENT_KEYS)
        if has_masks := self._labels_are_targets or "targets" in fields:
            optional = context.objective == "masked"  # `mask_tokens` gives the rows of other sources theirs.
            fields |= {
                name: STANDARD[name]._replace(optional=optional) for name in ("targets", "loss_weights")
            }
        if documents.spec.has_excluded_records or (documents.spec.has_labels and not has_masks):
            fields |= standard(LABELS)
        objective: Objective | None = "masked" if has_masks else None
        spec = Spec(fields, plan.length, plan.max_segments, objective)
        if not plan.max_segments and any(field.axes == ("segment",) for field in fields.values()):
            spec = dataclasses.replace(spec, max_segments=plan.most_segments(), takes_more_segments=True)
        for attachment in attachments:
            spec = attachment.add_to(spec)
        self._spec = self._left_to_blank = spec
        self._carried = [attachment for attachment in attachments if attachment.is_in(documents)]
        self._absent = [name for kind in attachments if kind not in self._carried for name in kind.fields]
        # A short cut for `method: none`: some documents can write whole records straight into a batch.
        is_whole = isinstance(plan, Unpacked) and not attachments
        self._write_rows = getattr(documents, "write_rows", None) if is_whole else None
        arrays = [dtype for dtype in documents.spec.token_fields.values() if dtype.shape]
        self._array_bytes_per_row = plan.length * sum(dtype.itemsize for dtype in arrays)

    @property
    def spec(self) -> Spec:
        return self._spec

    def read(self, picks: Picks, out: Batch) -> int | None:
        if self._array_bytes_per_row * len(picks.rows) <= LIMITS.array_bytes_at_once:
            return self._read(picks, out)
        count = max(1, LIMITS.array_bytes_at_once // self._array_bytes_per_row)
        shares = [
            Picks(*(values[at : at + count] for values in picks)) for at in range(0, len(picks.rows), count)
        ]
        largest: list[Any] = self.plan.context.files.map(lambda share: self._read(share, out), shares)
        return None if None in largest else max(largest)

    def _read(self, picks: Picks, out: Batch) -> int | None:
        if self._write_rows and self._write_whole_records(picks, out):
            return None
        segments, tokens = self.plan.read(picks)
        lengths = kernels.segment_lengths(tokens.bounds, segments.lengths)
        kernels.count_built(lengths, segments.bounds, picks.members, self.built)
        largest = self._write_tokens(tokens, lengths, segments.bounds, picks.slots, out)
        self._write_further_fields(picks, segments, tokens, lengths, out)
        for attachment in self._carried:
            source, documents = self.plan.context.name, self.plan.documents
            attachment.write(RowContents(source, documents, segments, tokens, lengths, picks.slots), out)
        self._fill_absent_attachments(picks.slots, out)
        if "pair_mask" in self.spec:
            pairs = out["segment_ids"][picks.slots].max(axis=1) // 2
            out["pair_mask"][picks.slots] = np.arange(out["pair_mask"].shape[1]) < pairs[:, None]
        if self.plan.end_tokens:
            kept = tokens.per_token.keys() - STANDARD.keys()
            _write_end_tokens(self.plan.end_tokens, picks, segments, np.diff(tokens.bounds), kept, out)
        if tokens.bad is not None:
            good = running_total(~tokens.bad)[segments.bounds]
            out["row_mask"][picks.slots[good[1:] == good[:-1]]] = False
        if tokens.excluded is not None:
            _blank_pieces(tokens.excluded, lengths, segments.bounds, picks.slots, self._left_to_blank, out)
            if self.masks_excluded_rows:
                out["row_mask"][picks.slots[tokens.excluded]] = False
        return largest

    def _write_whole_records(self, picks: Picks, out: Batch) -> bool:
        """False if a record is bad or overlong, which only the usual way can report."""
        assert isinstance(self.plan, Unpacked) and self._write_rows
        records = self.plan.records_in_blocks(picks)  # which, with one a row, are all of them
        if (tokens := self._write_rows(records, picks.slots, self.pad_id, out)) < 0:
            return False
        out[FOLLOWING][picks.slots] = IGNORE
        if SEGMENT_KEYS in self.spec:
            keys = fold_each(self.plan.context.key("records"), picks.epochs, records)
            out[SEGMENT_KEYS][picks.slots, :2] = 0  # Filling whole rows would cost a fifth of the rate.
            out[SEGMENT_KEYS][picks.slots, 0] = keys
        self.built[0] += len(records), tokens
        return True

    def _fill_absent_attachments(self, slots: np.ndarray, out: Batch) -> None:
        for name in self._absent:
            out[name][slots] = self.spec.fields[name].fill

    def _write_tokens(
        self, tokens: Tokens, lengths: np.ndarray, bounds: np.ndarray, slots: np.ndarray, out: Batch
    ) -> int | None:
        labels = tokens.ids if tokens.labels is None else tokens.labels
        kernels.write_tokens(tokens.ids, tokens.bounds, lengths, bounds, slots, self.pad_id, out["input_ids"])
        if LABELS in self.spec:
            trained = tokens.ids if self.spec.objective == "masked" else labels  # Stored masks are no labels.
            kernels.write_tokens(trained, tokens.bounds, lengths, bounds, slots, SAME_AS_INPUT, out[LABELS])
        kernels.write_layout(lengths, bounds, slots, out["segment_ids"], out["positions"])
        if self.plan.continues:
            kernels.write_following(labels, tokens.bounds, lengths, bounds, slots, out[FOLLOWING])
        else:
            out[FOLLOWING][slots] = IGNORE
        return None

    def _write_further_fields(
        self, picks: Picks, segments: Segments, tokens: Tokens, lengths: np.ndarray, out: Batch
    ) -> None:
        per_token, per_segment = (
            {name: values for name, values in stored.items() if not is_private(name)}
            for stored in (tokens.per_token, tokens.per_piece)
        )
        if self._labels_are_targets:
            labels = tokens.ids if tokens.labels is None else tokens.labels
            per_token |= {"targets": np.maximum(labels, 0), "loss_weights": (labels >= 0).astype(np.float32)}
        if SEGMENT_KEYS in self.spec:
            epochs = picks.epochs.repeat(np.diff(segments.bounds))
            keys = fold_each(self.plan.context.key("records"), epochs, segments.pieces.records)
            # Each piece of a cut record gets a key of its own.
            per_segment[SEGMENT_KEYS] = keys + segments.pieces.starts.astype(np.uint64)
        for name, values in per_token.items():
            if values.ndim > 1:
                stored, rows = values.view(np.uint8), _as_bytes(out[name])
                kernels.write_arrays(stored, tokens.bounds, lengths, segments.bounds, picks.slots, rows)
                continue
            fill = self.spec.fields[name].fill
            kernels.write_tokens(
                values, tokens.bounds, lengths, segments.bounds, picks.slots, fill, out[name]
            )
        for name, values in per_segment.items():
            numbers = np.arange(len(lengths) + 1)
            present = np.minimum(lengths, 1)
            fill = self.spec.fields[name].fill
            kernels.write_tokens(values, numbers, present, segments.bounds, picks.slots, fill, out[name])


class CausalWriter(Writer):
    """Does `next_token`'s work in the same pass over memory, which is what limits the common case."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        spec = self.spec.without(LABELS, FOLLOWING).with_fields(standard("targets", "loss_weights"))
        self._spec = dataclasses.replace(spec, objective="causal")
        self._left_to_blank = self._spec.without(*kernels.CAUSAL_FIELDS)

    def read(self, picks: Picks, out: Batch) -> int | None:
        if self._carried or not self.plan.documents.spec.is_in_place:
            return super().read(picks, out)
        segments = self.plan.segments(picks)
        pieces = self.plan.documents.in_place(segments.pieces)
        largest = self._write_causal(pieces, pieces.ids, segments.lengths, segments.bounds, picks.slots, out)
        if largest >= 2**31:
            return super().read(picks, out)  # which names the record that holds a negative id
        kernels.count_built(segments.lengths, segments.bounds, picks.members, self.built)
        self._fill_absent_attachments(picks.slots, out)
        return largest

    def _write_tokens(
        self, tokens: Tokens, lengths: np.ndarray, bounds: np.ndarray, slots: np.ndarray, out: Batch
    ) -> int | None:
        ids = np.ascontiguousarray(tokens.ids)
        labels = ids if tokens.labels is None else np.ascontiguousarray(tokens.labels)
        pieces = InPlace(ids, tokens.bounds, tokens.bounds, tokens.excluded)
        return self._write_causal(pieces, labels, lengths, bounds, slots, out)

    def _write_causal(
        self,
        pieces: InPlace,
        labels: np.ndarray,
        lengths: np.ndarray,
        bounds: np.ndarray,
        slots: np.ndarray,
        out: Batch,
    ) -> int:
        starts, fields = pieces.starts, tuple(out[name] for name in kernels.CAUSAL_FIELDS)
        if pieces.excluded is not None:
            starts = starts.copy()
            starts[pieces.excluded] = kernels.BLANK
        segments = starts, lengths, pieces.bounds
        return kernels.write_causal_rows(
            pieces.ids, labels, segments, bounds, slots, self.pad_id, self.plan.continues, fields
        )


def _further_fields(plan: Plan) -> dict[str, Field]:
    stored, fields = plan.documents.spec, {}
    for name, dtype in {**stored.token_fields, **stored.record_fields}.items():
        if is_private(name):
            continue
        axis: Axis = "token" if name in stored.token_fields else "segment"
        if axis == "segment" and plan.max_segments is None and not isinstance(plan, Concat):
            raise ConfigError(
                f"packing.max_segments: source {plan.context.name!r} has one {name} a segment, so its shape "
                "needs this key. Set it."
            )
        fields[name] = STANDARD.get(name) or Field(
            dtype.base, (axis, *dtype.shape), dtype.base.type(0), cleared=True
        )
    if stored.has_pairs and plan.max_segments:
        fields |= standard(pair_mask=(plan.max_segments // 2,))
    return fields


def _write_end_tokens(
    end_tokens: tuple[int, int],
    picks: Picks,
    segments: Segments,
    read: np.ndarray,
    kept: set[str],
    out: Batch,
) -> None:
    """Where a piece was cut from its record, puts the start or end token over the token at that edge."""
    lengths = np.minimum(read, segments.lengths)
    is_cut_at_start, is_cut_at_end = (segments.pieces.starts > 0) & (lengths > 0), read > lengths
    rows = np.arange(len(picks.slots)).repeat(np.diff(segments.bounds))
    before = running_total(lengths)
    firsts = before[:-1] - before[segments.bounds[rows]]
    edges = ((is_cut_at_start, firsts), (is_cut_at_end, firsts + lengths - 1))
    for token, (is_cut, columns) in zip(end_tokens, edges, strict=True):
        # What was stored about the token that it covers must go too.
        values = {"input_ids": token, LABELS: SAME_AS_INPUT, "targets": 0, "loss_weights": 0}
        values |= dict.fromkeys(kept, 0)
        for name in values.keys() & out.keys():
            out[name][picks.slots[rows[is_cut]], columns[is_cut]] = values[name]


def _blank_pieces(
    pieces: np.ndarray, lengths: np.ndarray, bounds: np.ndarray, slots: np.ndarray, spec: Spec, out: Batch
) -> None:
    """Blanks the excluded `pieces` of rows that have been written. Their segments and positions stay."""
    if not len(pieces) or not spec.fields:
        return
    spans = kernels.spans_in_rows(pieces, lengths, bounds, slots)
    for name, field in spec.fields.items():
        if field.axes[:1] == ("token",) and len(field.axes) > 1:
            width = out[name][0, 0].nbytes
            kernels.fill_spans(spans * [1, width, width, 1], 0, _as_bytes(out[name]))
        elif field.axes[:1] == ("token",) and name not in _NEVER_BLANKED:
            kernels.fill_spans(spans, IGNORE if name == LABELS else int(field.fill), out[name])
        elif field.axes[:1] == ("segment",):
            kernels.fill_spans(_as_segments(spans, out["segment_ids"]), int(field.fill), out[name])
    if "pair_mask" in spec:
        kernels.fill_spans(_as_segments(spans, out["segment_ids"], together=2), False, out["pair_mask"])
    if FOLLOWING in spec:
        span_slots, _, _, ends_row = spans.T
        out[FOLLOWING][span_slots[ends_row > 0]] = IGNORE


def _as_bytes(field: np.ndarray) -> np.ndarray:
    """`[rows, bytes]`, since kernels know no 16-bit reals."""
    return field.view(np.uint8).reshape(len(field), -1)


def _as_segments(spans: np.ndarray, segment_ids: np.ndarray, together: int = 1) -> np.ndarray:
    """The same spans, counted from 0 in segments, or in groups of so many."""
    slots, starts, _, _ = spans[spans[:, 1] < spans[:, 2]].T
    places = (segment_ids[slots, starts] - 1) // together
    return np.stack([slots, places, places + 1], axis=1)
