"""The SHA-256 of files that are read whole, which their derived data is stored under.

A file's sampled `identity`, size and modification time miss an edit that keeps all three. The hash is cached
under the file's status, so a file that was only touched or copied is hashed again, but not tokenised again.
"""

import hashlib
from collections.abc import Sequence

from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.derived import Entry
from jax_pretrain_data._src.storage.file import File, MemoryFile


def hash_files(files: Sequence[File], context: Context) -> None:
    """Gives each file its content hash, and so its final `cache_key`."""

    def hash_file(file: File) -> None:
        file._content_hash = hash_entry(file, context).notes["hash"] if needs_pass(file) else file.identity

    context.files.map(
        hash_file, [file for file in files if file._content_hash is None and not isinstance(file, MemoryFile)]
    )


def read_whole(shards: Sequence[Shard], context: Context) -> list[File]:
    """The files to hash. `holdout` and `where` also read those whole that are otherwise read in place."""
    scanned = (shard for shard in shards if shard.is_read_whole or context.scans_records)
    return [file for shard in scanned if not shard._has_a_file_a_record for file in shard.files]


def needs_pass(file: File) -> bool:
    """Whether its hash takes a pass over it. A small file's sample is all of it."""
    return len(file._sampled_ranges()) > 1


def hash_entry(file: File, context: Context) -> Entry:
    def build(writer: object) -> dict[str, str]:
        with file.open() as stream:
            return {"hash": hashlib.file_digest(stream, "sha256").hexdigest()[:32]}  # type: ignore[call-overload]

    key = [file.identity, file.name, file.version, file.touched, file.inode]
    return context.cache.entry("file-hash", key, build, of=file.path)
