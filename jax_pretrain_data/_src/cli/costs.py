"""What one host of many holds and reads, for `inspect --hosts`. See `docs/running/preparing.md`.

They cover the first stage of a prepared run, and the sources whose tokens are read by range. They give sizes
and counts of requests, which hold on any machine.
"""

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.cli.estimate import Scale
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.length_index import HELD, page_size
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.derived.entry_file import PAGE
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.placement import Placement
from jax_pretrain_data._src.loader.prefetch import threads_and_depth
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.order.costs import COST_BYTES
from jax_pretrain_data._src.order.stream import Stream
from jax_pretrain_data._src.packing.best_fit import BestFit
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.packing.piece_kernels import PIECE_BYTES
from jax_pretrain_data._src.packing.shuffled import ShuffledConcat
from jax_pretrain_data._src.storage.gather import chunk_bytes

LABELS = {
    "cache_bytes": "Size of the cache, which all hosts share",
    "start_bytes": "Memory for lists of files and indexes",
    "prefetch_bytes": "Memory for prefetched batches",
    "start_requests": "Requests at start-up, if in a bucket",
    "step_bytes": "Token data read per step",
    "step_requests": "Requests per step, if in a bucket",
}

_BYTES_PER_FILE, _REQUESTS_PER_SOURCE = 1000, 5  # at a start
_SAMPLED_STEPS = 256


class _Reads(NamedTuple):
    """What each row of a source reads from one kind of file."""

    ranges: float
    bytes: float
    stored_per_record: float  # the size of those files for each record, in bytes


def estimate(
    run: Run, row_shares: dict[str, float], scales: Mapping[str, Scale], hosts: int
) -> dict[str, int]:
    """`row_shares` has each source's share of a batch."""
    graph, batch_size = Graph(run, Placement(hosts, [hosts // 2])), run.shape(0).rows
    costs = collections.defaultdict[str, float](float)
    costs["prefetch_bytes"] = threads_and_depth(graph)[1] * graph.largest_batch_bytes
    length = run.schedule.period(0).length
    stream = run.streams[length]
    for number, lane_shares in enumerate(_lane_shares(graph, stream)):
        in_batch = batch_size * row_shares.get(run.names[number], 0)
        rows = run.sources_at[length][number] if in_batch else run.sources[number]
        if not (isinstance(rows, PackedRows) and isinstance(stored := rows.documents.stored, ShardDocuments)):
            continue
        scale = scales[run.names[number]].stored
        for key, cost in _fixed_costs(rows, stored, scale).items():
            costs[key] += cost
        for reads in _reads_of_a_row(rows, stored, scale) if in_batch else ():
            if rows.blocks_in_use(graph.at(0).share):
                requests, size = _in_chunks(rows, reads, lane_shares)
            else:
                requests, size = reads.ranges / hosts, reads.bytes / hosts
            costs["step_requests"] += in_batch * requests
            costs["step_bytes"] += in_batch * size
        if stream.costs and rows.work_key:  # Every host reads the cost of every row.
            costs["step_requests"] += in_batch / LIMITS.cost_chunk_draws
            costs["step_bytes"] += in_batch * COST_BYTES
    return {key: math.ceil(costs[key]) for key in LABELS}


def _fixed_costs(rows: PackedRows, stored: ShardDocuments, scale: float) -> dict[str, float]:
    """`stored` may be a sample of a source that is `scale` times as large."""
    page = page_size(records := round(scale * len(stored)))
    files = sum(
        len(shard.files)
        for shard in (*stored.shards, *(stored.shard_list.unread.shards if scale > 1 else ()))
    )
    cached = [shard.summary for shard in stored.shards if shard.entry]
    return {
        "cache_bytes": scale
        * (
            sum(summary.lengths_at + 12 * summary.record_count for summary in cached)
            + (PIECE_BYTES * rows.plan.piece_count if isinstance(rows.plan, BestFit) else 0)
            + (16 * len(rows.documents) if isinstance(rows.plan, ShuffledConcat) else 0)
        ),
        "start_bytes": files * _BYTES_PER_FILE + (4 * records if page == HELD else 12 * records / page),
        "start_requests": _REQUESTS_PER_SOURCE + math.ceil(files / LIMITS.keys_per_page),
    }


def _reads_of_a_row(rows: PackedRows, stored: ShardDocuments, scale: float) -> list[_Reads]:
    plan, lengths = rows.plan, rows.documents.lengths
    width = max(shard.summary.layout.width for shard in stored.shards)
    records = len(plan.selection.records) / len(rows)
    kept = lengths.record_count / len(stored) if lengths is not stored.lengths else None
    reads, page = [], page_size(round(scale * len(stored)))
    if isinstance(plan, BestFit):
        runs = pieces = plan.piece_count / len(rows)
        reads.append(_Reads(pieces, pieces * PAGE, PIECE_BYTES * pieces / records))
    elif isinstance(plan, ShuffledConcat):  # It reads where its groups lie, and then those.
        runs = pieces = records + 1
        reads.append(_Reads(2, 2 * PAGE + 16 * (LIMITS.documents_per_group + records), 16))
    else:  # Consecutive records are one range, unless those between them were left out.
        runs, pieces = 1 + max(0, records - 1) * (1 - (kept or 1)), 1
        if not lengths.is_held or (scale > 1 and page != HELD):
            reads.append(_Reads(1, 4 * (page + records), 4))
    if kept:
        reads.append(_Reads(pieces, pieces * PAGE, 16))
    sealing = runs * PAGE if stored.shards[0].entry else 0  # A token cache is read in whole pages.
    per_record = width * stored.lengths.token_count / len(rows.documents)
    tokens = min(plan.length, len(plan.tokens) / len(rows))
    return [*reads, _Reads(runs, width * tokens + sealing, per_record)]


def _in_chunks(rows: PackedRows, reads: _Reads, lane_shares: np.ndarray) -> tuple[float, float]:
    """This host's requests and bytes for each row of the whole batch, where it reads windows in chunks."""
    selection = rows.plan.selection
    block_bytes = int(selection.block_records * reads.stored_per_record)
    block_rows = selection.block_records * len(rows) / len(selection.records)
    size = chunk_bytes(block_bytes)
    chunks = block_bytes / size + 1
    # A chunk is fetched if any of the host's ranges reaches into it.
    ranges = lane_shares * block_rows * (reads.ranges + reads.bytes / size)
    requests = float(np.mean(-chunks * np.expm1(-ranges / chunks))) / block_rows
    return requests, requests * size


def _lane_shares(graph: Graph, stream: Stream) -> list[np.ndarray]:
    """For each source, how much of each lane's rows this host builds."""
    schedule, first = graph.run.schedule, graph.run.schedule.period(0)
    own, lanes = graph.placement.rows(first.shape), [order.lanes for order in stream.orders]
    if stream.costs or max(lanes) == 1:
        return [np.array([len(own) / first.shape.rows])] * len(lanes)
    steps = [step for step in range(min(_SAMPLED_STEPS, len(graph.source))) if schedule.period(step) is first]
    sources, draws = np.stack([stream.draw(step) for step in steps], axis=1)
    shares = []
    for source, count in enumerate(lanes):
        in_all, in_own = (
            np.bincount(draws[:, rows][sources[:, rows] == source] % count, minlength=count)
            for rows in (slice(None), own)
        )
        shares.append(in_own / np.maximum(in_all, 1))
    return shares
