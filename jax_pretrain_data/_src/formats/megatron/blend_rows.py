"""The rows of a blend."""

import functools
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.spec import Batch, Spec, standard
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.formats.megatron import gpt_rows, sample_order
from jax_pretrain_data._src.formats.megatron.blend_keys import MEGATRON_ORDER, BlendKeys, list_corpora
from jax_pretrain_data._src.formats.megatron.corpus import Corpus
from jax_pretrain_data._src.formats.megatron.index import BlendIndex, Found
from jax_pretrain_data._src.packing.rows import Picks, Rows, Span, span_holding


class BlendRows(Rows):
    """Row r is item `consumed_samples + r` of the blend."""

    own_order = MEGATRON_ORDER

    def __init__(
        self, blend: BlendKeys, corpora: list[Corpus], context: Context, limit: int | None = None
    ) -> None:
        super().__init__(context)
        self.blend = blend
        self.tokens: ShardDocuments = list_corpora(corpora, context).open()
        plan = blend._plan(self.tokens)
        self.items = min(plan.items, limit or plan.items)
        if blend.consumed_samples >= self.items:
            raise ConfigError(
                f"consumed_samples: {blend.consumed_samples:,} leaves none of the blend's {self.items:,} "
                "samples. Check it and `samples` against the Megatron run."
            )
        self.index = BlendIndex(plan, self.tokens, context)
        self._splits = blend.reset_position_ids or bool(blend.reset_attention_mask)

    def __len__(self) -> int:
        return self.items - self.blend.consumed_samples

    @property
    def identity(self) -> str:
        return self.tokens.identity

    @property
    def counts(self) -> dict[str, int]:
        return {
            "records": len(self.tokens),
            "tokens": len(self.tokens.lengths.tokens_in(range(len(self.tokens)))),
            "rows": len(self),
        }

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(
            standard(*gpt_rows.FIELDS, "dataset_ids"),
            self.blend.length,
            None if self._splits else 1,
            "causal",
        )

    def find(self, rows: np.ndarray) -> Found:
        return self.index.find(rows + self.blend.consumed_samples)

    def text(self, found: Found, count: int, skips: np.ndarray | int = 0) -> np.ndarray:
        """`count` tokens of each sample, after its first `skips`."""
        return self.tokens.read(self._clip(found, count, skips)).ids.reshape(-1, count)

    def spans(self, found: Found, count: int, skips: np.ndarray | int = 0) -> list[list[Span]]:
        """Where those tokens are stored."""
        records, starts, counts, _ = self._clip(found, count, skips)
        pieces = np.stack([records, starts, starts + counts], axis=1)
        return [
            [
                Span(self.context.name, *self.tokens.locate(record)[:2], start, stop)
                for record, start, stop in row.tolist()
                if start < stop
            ]
            for row in np.split(pieces, found.bounds[1:-1])
        ]

    def _clip(self, found: Found, count: int, skips: np.ndarray | int) -> Pieces:
        records = found.sequences + self.tokens.parts.bounds[found.corpora].repeat(np.diff(found.bounds))
        firsts, lengths = self.tokens.lengths.find(records)
        starts, counts = sample_order.clip_sequences(lengths, found.bounds, found.offsets + skips, count)
        return Pieces(records, starts, counts, firsts + starts)

    def read(self, picks: Picks, out: Batch) -> int:
        blend, found = self.blend, self.find(picks.rows)
        eod, pad = (gpt_rows.NO_TOKEN if token is None else token for token in (blend.eod, blend.pad))
        text = self.text(found, blend.length + 1)
        gpt_rows.write_rows(
            text,
            picks.slots,
            eod if blend.eod_mask_loss else gpt_rows.NO_TOKEN,
            eod if self._splits else gpt_rows.NO_TOKEN,
            blend.reset_position_ids,
            pad,
            tuple(out[name] for name in gpt_rows.FIELDS),
        )
        out["dataset_ids"][picks.slots] = found.corpora
        return int(text.max())

    def trace(self, picks: Picks) -> list[list[Span]]:
        return self.spans(self.find(picks.rows), self.blend.length)

    def span_at(self, pick: Picks, field: str, place: int) -> Span:
        (spans,) = self.spans(self.find(pick.rows), self.blend.length + 1)
        return span_holding(spans, place + (field == "targets"))

    def work(self, picks: Picks, power: int) -> np.ndarray:
        if not self._splits:
            return np.full(len(picks.rows), self.blend.length**power)
        # Sequences stand in for segments, which they are if each ends in the only `eod` that it has.
        found = self.find(picks.rows)
        return np.diff(running_total(self._clip(found, self.blend.length, 0).counts ** power)[found.bounds])

    @property
    def fill(self) -> float:
        return 1.0

    def warmup(self, out: Batch) -> None:
        super().warmup(out)
        out["dataset_ids"][:] = 0

    def summary(self) -> dict[str, Any]:
        corpora = list[dict[str, Any]]()
        parts = zip(self.tokens.shards, self.index.plan.corpora, self.index.drawn, strict=True)
        for first, (corpus, passes, drawn) in zip(self.tokens.parts.bounds.tolist(), parts, strict=False):
            tokens = len(
                self.tokens.lengths.tokens_in(
                    range(first + passes.sequences.start, first + passes.sequences.stop)
                )
            )
            counts = {"records": len(passes.sequences), "tokens": tokens, "samples": drawn}
            corpora.append({"path": corpus.file.path, **counts, "epochs": drawn * self.blend.length / tokens})
        totals = {key: sum(corpus[key] for corpus in corpora) for key in ("records", "tokens")}
        return totals | {"tokens_in_rows": len(self) * self.blend.length, "corpora": corpora}
