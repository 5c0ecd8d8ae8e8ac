"""What preparing, starting and stepping a run cost, by the formulas of `docs/scale.md`."""

import math
from typing import Any

from jax_pretrain_data._src.cli.recipe_tables import Table
from jax_pretrain_data._src.corpus.page_tables import HELD, page_size
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.packing.best_fit import BestFit
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.packing.piece_kernels import PIECE_BYTES

# `docs/scale.md` says where these were measured. The rates are those of one core.
_TOKENISED_A_SECOND, _INDEXED_A_SECOND, _PLANNED_A_SECOND = 10e6, 80e6, 8e6
_START_SECONDS, _START_SECONDS_A_SOURCE, _START_SECONDS_A_FILE = 0.6, 1e-3, 40e-6
_START_BYTES_A_FILE = 1000
_REQUESTS_A_SOURCE, _KEYS_A_PAGE = 5, 1000

_LABELS = {
    "prepare_cpu_seconds": "prepare: CPU-seconds",
    "cache_bytes": "prepare: bytes in the cache",
    "start_seconds": "a start: seconds, on a disk",
    "start_bytes": "a start: bytes held for files and indexes",
    "start_requests": "a start: requests to buckets",
    "step_bytes": "a step: bytes read",
    "step_requests": "a step: requests, if all is in buckets",
}


def estimate(run: Run, row_shares: dict[str, float], hosts: int) -> dict[str, int]:
    """For one host, at the first stage. Sources that are not tokens read by range are left out."""
    costs = dict.fromkeys(_LABELS, 0.0) | {"start_seconds": _START_SECONDS}
    for rows in run.sources:
        if isinstance(rows, PackedRows) and isinstance(stored := rows.documents.stored, ShardDocuments):
            rows_a_step = run.shape(0).rows / hosts * row_shares.get(rows.context.name, 0)
            for key, cost in _of_source(rows, stored, rows_a_step).items():
                costs[key] += cost
    return {key: math.ceil(cost) for key, cost in costs.items()}


def _of_source(rows: PackedRows, stored: ShardDocuments, rows_a_step: float) -> dict[str, float]:
    records, tokens, page = len(stored), stored.lengths.token_count, page_size(len(stored))
    files = sum(len(shard.files) for shard in stored.shards)
    cached = [shard.facts for shard in stored.shards if shard.entry]
    pieces = rows.plan.piece_count if isinstance(rows.plan, BestFit) else 0
    token_bytes = rows.plan.length * max(shard.facts.form.width for shard in stored.shards)
    if pieces:
        row_requests, row_bytes = 2 * pieces / len(rows), token_bytes + 512 * pieces / len(rows)
    else:
        row_requests, row_bytes = 1 + (page != HELD), token_bytes + 4 * page
    return {
        "prepare_cpu_seconds": (tokens / _TOKENISED_A_SECOND if cached else 0)
        + records / _INDEXED_A_SECOND
        + pieces / _PLANNED_A_SECOND,
        "cache_bytes": sum(facts.lengths_at + 12 * facts.record_count for facts in cached)
        + PIECE_BYTES * pieces,
        "start_seconds": _START_SECONDS_A_SOURCE + files * _START_SECONDS_A_FILE,
        "start_bytes": files * _START_BYTES_A_FILE + (4 * records if page == HELD else 12 * records / page),
        "start_requests": _REQUESTS_A_SOURCE + math.ceil(files / _KEYS_A_PAGE),
        "step_bytes": rows_a_step * row_bytes,
        "step_requests": rows_a_step * row_requests,
    }


def table(result: dict[str, Any]) -> Table:
    rows = [[label, result["costs"][key]] for key, label in _LABELS.items()]
    return Table(
        "Estimated costs of the sources of tokens, for each host and without windows", ["", ""], rows
    )
