"""Which files are shards. Their names are no sure guide: they end in .h5, .hdf5, .hdf or nothing."""

import re

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.options import Paths
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths import find_files

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SIGNATURE_OFFSETS = (0, 512, 1024, 2048, 4096)  # A user's own header may come first.
# These are taken unread, so that a damaged one is an error and not passed over.
_SHARD_NAME = re.compile(r".*\.(h5|hdf5?)|[^.]*[0-9]")
_LEFTOVER_NAME = re.compile(r".*(\.(tmp|temp|part|partial|incomplete|bak|old|orig)|\.(h5|hdf5?)\..*|~)")


def find_shards(files: FileSystem, paths: Paths) -> list[File]:
    found = find_files(files, paths, _is_shard)
    # MLPerf keeps eval_all.hdf5 beside the 10,000 examples that were picked from it.
    whole = next((file for file in found if "eval_all" in file.name), None)
    if whole and len(found) > 1 and not isinstance(paths, tuple):
        checks.report(
            "duplicate_files",
            f"path: by its name, {whole.path} holds the examples of the shards beside it, which would be "
            "read twice. Select it or them with a glob.",
        )
    return found


def _is_shard(file: File) -> bool:
    name = file.name.lower()
    if _SHARD_NAME.fullmatch(name):
        return True
    if _LEFTOVER_NAME.fullmatch(name):
        return False
    head = file.read(0, min(file.size, _SIGNATURE_OFFSETS[-1] + len(_SIGNATURE)))
    return any(head.startswith(_SIGNATURE, offset) for offset in _SIGNATURE_OFFSETS)
