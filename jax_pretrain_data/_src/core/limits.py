"""The sizes, counts and times at which the library divides its work, waits or refuses input."""

import dataclasses


@dataclasses.dataclass(slots=True)
class Limits:
    """Code reads these from `LIMITS` when it needs them, so that tests can reach a limit with little data."""

    # Storage

    # Derived data
    entry_bytes_in_memory: int = 4 << 20  # the largest stream or paged array that is read whole and held

    # Text

    # Shards and records

    # Documents and subsets

    # Formats of records

    # BERT, Megatron and image-text files

    # Preparing

    # The loader


LIMITS = Limits()
