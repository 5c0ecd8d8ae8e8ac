"""The sizes, counts and times at which the library divides its work, waits or refuses input."""

import dataclasses


@dataclasses.dataclass(slots=True)
class Limits:
    """Code reads these from `LIMITS` when it needs them, so that tests can reach a limit with little data."""

    # Storage
    requests_in_flight: int = 128  # at most, for the whole process, which also bounds its connections
    first_retry_pause: float = 0.1  # seconds
    least_seconds_to_resend: float = 0.1  # A request that is younger is never sent again.
    watchdog_interval: float = 0.25  # seconds between looks for stalled reads
    keys_per_page: int = 1000  # of a bucket's listing
    upload_part_bytes: int = 8 << 20
    seconds_to_open_download: float = 10  # A copy is spared so long, for whoever has asked for it.
    # obstore asks again 5 minutes before this ends, and boto3 gives out nothing with under 10 minutes left.
    aws_lease_seconds: float = 600
    idle_buffer_bytes: int = 512 << 20  # the most that the pool of array memory holds unused

    # Derived data
    entry_bytes_in_memory: int = 4 << 20  # the largest stream or paged array that is read whole and held

    # Text
    long_text: int = 1 << 21  # characters from which a text is tokenised in chunks
    text_chunk: int = 1 << 17  # characters in each of those chunks
    slow_tokenizer_bytes: int = 100 << 20  # to tokenise, from which an old `tokenizers` gets a warning

    # Shards and records
    chunk_bytes: int = 2 << 20  # of records, scanned at a time: enough to keep every core tokenising
    chunk_records: int = 8192
    # Decoded bytes that a shuffle mixes at once where records can only be read in large blocks. It decides
    # the shuffled order, so it can never change.
    window_bytes: int = 256 << 20
    smallest_token_part: int = 16 << 20  # bytes of a file that is divided to be tokenised
    shards_per_index_part: int = 256

    # Documents and subsets
    lengths_in_memory: int = 1 << 19  # the most records of a source whose lengths a start holds
    # Records in a page of the length index. The largest costs a start under a byte for 256 records.
    length_page_sizes: tuple[int, ...] = (256, 512, 1024, 2048, 4096)
    records_per_subset_part: int = 1 << 22
    exclude_bytes_cached: int = 1 << 20  # Parsing a shorter list is as quick as asking a bucket for an entry.

    # Formats of records
    json_read: int = 1 << 20  # characters of a JSON array that are read at a time

    # BERT, Megatron and image-text files
    megatron_index_chunk: int = 1 << 18  # values of an .idx that are read or written at a time
    blend_chunk: int = 1 << 16  # values of a blend's order that are built at a time; they fit the CPU's cache
    blend_page_items: int = 4096  # items of a blend that are looked up together, since steps come in order
    tsv_always_scanned: int = 8 << 20  # bytes, below which scanning a TSV is as quick as checking its index
    tsv_chunk: int = 4 << 20  # bytes of a TSV that are scanned at a time
    tsv_checked_lines: int = 32  # offsets of a .lineidx that are checked before it is trusted

    # Packing
    # What an epoch permutes at once under `shuffle_documents`. It decides the order, so it can never change.
    documents_per_group: int = 128
    # Of kept arrays, read and then written into rows while they are still in the CPU's cache.
    array_bytes_at_once: int = 4 << 20

    # Preparing
    pieces_per_part: int = 1 << 23  # of a plan's table. The parts' keys hold it.
    export_copy_bytes: int = 16 << 20  # of tokens that are copied at once, to leave out excluded records

    # Row costs, for `balance`. All are powers of two.
    cost_chunk_draws: int = 1 << 11  # that a host computes or reads at once
    cost_part_draws: tuple[int, int] = (1 << 14, 1 << 22)  # in the first and the largest part of a table

    # The loader
    prefetch_batches: int = 100  # by default, if they fit in `prefetch_bytes`
    prefetch_bytes: int = 2 << 30
    history_numbers: int = 2000  # A state spells out this much of its history, and hashes what came before.


LIMITS = Limits()
