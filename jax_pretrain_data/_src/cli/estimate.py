"""A run for `inspect` whose large sources are not tokenised yet: each is opened on a sample, and scaled up.

The sample is the share that a small `shrink_to` gives. It is scaled by the bytes that its records really
cover, so their rounding adds no error.
"""

import contextlib
import dataclasses
import itertools
import math
import time
from typing import Any, NamedTuple, cast

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.corpus.share import EmptyShare, Share
from jax_pretrain_data._src.corpus.tokens.cached import TokensArtifact
from jax_pretrain_data._src.derived import NotBuilt, only_reading
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.loader.run import Run, open_source, source_artifacts
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.order.shuffle import Geometry, geometry_of
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.packing.rows import Rows

_SAMPLE_BYTES = 16 << 20  # of stored files. One source gets half, and each of many a sixteenth.
_WORTH_SAMPLING = 4  # A source is sampled if so many times the sample's bytes are left to tokenise.
# If filters leave fewer records of a sample, one that is `_GROWTH` times as large is taken, up to twice.
_FEWEST_KEPT, _GROWTH = 200, 8
_DECODED_RECORDS, _DECODED_TOKENS = 512, 1 << 19  # at most, and about at most, to judge a source's text
# They need the records' numbers, which a sample does not count. The first three only change a source's size.
_LEFT_OUT = dict.fromkeys(("records", "fraction", "sample", "exclude"))
_OF_STORED = ("records_stored", "tokens_stored", "tokenise_cpu_seconds")


class Scale(NamedTuple):
    """How many times as large a source is as its sample."""

    stored: float = 1  # before its filters
    kept: float = 1
    sampled_records: int = 0  # 0 if the source is opened whole


class SampledRun(Run):
    """Its schedule is the whole run's. Its `sources` may be samples, which `scales` relate to the whole."""

    def __init__(self, settings: Settings) -> None:
        self.scales = dict.fromkeys(settings.sources, Scale())
        self._sample_bytes = _SAMPLE_BYTES // min(len(settings.sources) + 1, 16)
        super().__init__(settings, is_partial=True)
        self.unopened.check_all()
        if not any(scale.sampled_records for scale in self.scales.values()):
            self.context.exclude_lists.check()

    def _open_source(self, name: str) -> list[Rows]:
        source = self.settings.sources[name]
        if not isinstance(source, Format) or self.settings.cache == "require":
            return super()._open_source(name)
        with contextlib.suppress(NotBuilt), only_reading():
            return super()._open_source(name)
        if not (tokens := _tokens(self.settings, self.context, name)):
            return super()._open_source(name)
        with only_reading():
            left = sum(part.size for part in tokens.missing())
        if left <= _WORTH_SAMPLING * self._sample_bytes:
            return super()._open_source(name)
        return self._open_sample(name, source)

    def _open_sample(self, name: str, source: Format) -> list[Rows]:
        sources = self.settings.sources | {name: dataclasses.replace(source, **cast(Any, _LEFT_OUT))}
        settings = dataclasses.replace(self.settings, sources=sources)
        size = cast(
            TokensArtifact, _tokens(settings, dataclasses.replace(self.context, shrink_to=None), name)
        )
        for growth in (1, _GROWTH, _GROWTH**2):
            share = growth * self._sample_bytes / size.estimate
            context = dataclasses.replace(self.context, shrink_to=share if share < 1 else None)
            try:
                versions = open_source(settings, context, name)
            except EmptyShare:
                if growth < _GROWTH**2:
                    continue
                raise
            rows = versions[0]
            if isinstance(rows, PackedRows):  # Otherwise a validation set has nothing of the sample.
                stored = rows.documents.stored
                if share >= 1 or len(rows.documents) >= min(_FEWEST_KEPT, len(stored) / 2):
                    break
        if isinstance(rows, PackedRows):
            whole = size.estimate / sum(map(_covered_bytes, stored.shard_list))
            scale = whole * (settings.shrink_to or 1)
            self.scales[name] = Scale(scale, scale * _selected(source, whole * len(stored)), len(stored))
        return versions

    def _geometry(self, rows: Rows) -> Geometry:
        return geometry_of(rows, self.scales[rows.context.name].kept)


def text_figures(rows: Rows, *, is_timed: bool) -> dict[str, float]:
    """The bytes of text in the selected documents, and the CPU-seconds that the stored ones take to tokenise.

    Both go by evenly spaced documents, decoded. Control tokens count as no text.
    """
    if not isinstance(rows, PackedRows) or not (encoder := rows.context.encoder):
        return {}
    documents, records = rows.documents, rows.plan.selection.records
    tokens = len(documents.lengths.tokens_in(records))
    count = min(len(records), _DECODED_RECORDS, divide_up(_DECODED_TOKENS * len(records), max(1, tokens)))
    sample = documents.read(documents.whole(records.start + np.arange(count) * len(records) // count))
    is_text = (sample.ids < encoder.vocab_size) & ~np.isin(sample.ids, list(encoder.special_ids))
    pieces = itertools.pairwise(sample.bounds.tolist())
    texts = [encoder.decode(sample.ids[start:stop][is_text[start:stop]].tolist()) for start, stop in pieces]
    figures: dict[str, float] = {
        "text_bytes": sum(len(text.encode()) for text in texts) * tokens // max(1, len(sample.ids))
    }
    if is_timed:
        started = time.process_time()
        encoder.encode(texts)
        seconds_a_token = (time.process_time() - started) / max(1, len(sample.ids))
        figures["tokenise_cpu_seconds"] = seconds_a_token * documents.stored.lengths.token_count
    return figures


def scaled(summary: dict[str, Any], scale: Scale) -> dict[str, Any]:
    """The counts of a source, from the `Rows.summary` of its sample."""
    if not scale.sampled_records:
        return summary
    counts = {
        key: math.ceil(value * (scale.stored if key in _OF_STORED else scale.kept))
        for key, value in summary.items()
        if isinstance(value, int | float) and key not in ("most_segments", "fill")
    }
    lengths = [bar | {"records": round(bar["records"] * scale.kept)} for bar in summary["lengths"]]
    return summary | counts | {"lengths": lengths, "sampled_records": scale.sampled_records}


def _tokens(settings: Settings, context: Any, name: str) -> TokensArtifact | None:
    artifacts = source_artifacts(settings, context, name)
    return next((artifact for artifact in artifacts if isinstance(artifact, TokensArtifact)), None)


def _covered_bytes(shard: Shard) -> float:
    return sum(stretch.size for stretch in shard.taken) if isinstance(shard, Share) else shard.file.size


def _selected(source: Format, records: float) -> float:
    """The share of a source with so many `records` that the keys in `_LEFT_OUT` select."""
    in_range = source.fraction or [min(1, bound / records) for bound in source.records or (0, records)]
    sampled = source.sample or (0, 1)
    return (in_range[1] - in_range[0]) * (sampled[1] - sampled[0])
