"""The names in `jax_pretrain_data.ext` that serve formats.

Our formats import them from here, since the public module imports this package.
"""

from collections.abc import Callable

from jax_pretrain_data._src.core.checks import report
from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError, quoted
from jax_pretrain_data._src.core.options import LOCATION, Paths
from jax_pretrain_data._src.corpus.shards import Scanned, Shard
from jax_pretrain_data._src.corpus.tokens.ranges import TokenRangeShard
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.random_access import FolderShard, NumberedShard, RangeShard
from jax_pretrain_data._src.storage import paths
from jax_pretrain_data._src.storage.decoding import open_decompressed, open_text
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import refuse_other_kind
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.splits import check_splits
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES, load_json

__all__ = [
    "LOCATION",
    "MAX_RECORD_BYTES",
    "BadContent",
    "ConfigError",
    "DataError",
    "File",
    "FileSystem",
    "FolderShard",
    "Format",
    "NumberedShard",
    "RangeShard",
    "Scanned",
    "Shard",
    "TokenRangeShard",
    "check_splits",
    "find_files",
    "load_json",
    "open_decompressed",
    "open_text",
    "quoted",
    "refuse_other_kind",
    "report",
]


def find_files(files: FileSystem, path: Paths, is_data: Callable[[File], bool]) -> list[File]:
    """The files that a source's `path` stands for, in order. `is_data` picks those of a folder."""
    return paths.find_files(files, path, is_data)
