"""What to tell the user when the cache or an export cannot be written."""

import contextlib
import errno
import os
from collections.abc import Iterator

from jax_pretrain_data._src.core.errors import ConfigError

CLAIM, CONFIG = "export.json", "config.yaml"  # the first file of an export, and the last
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_NO_ACCESS = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST)
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP)


class CacheError(ConfigError):
    """An entry may not or cannot be stored."""

    _is_complete = True


@contextlib.contextmanager
def explaining_write_failures(subject: str, *folders: str, is_export: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # The block also reads data, to which access can be denied as well.
        path = str(error.filename)
        is_ours = any(path.startswith(folder) or folder.startswith(path) for folder in folders)
        is_export = is_export or _is_in_unfinished_export(folders[0])
        if error.errno in _UNSUPPORTED and (is_ours or error.filename is None):
            example = "--export=s3://bucket/data" if is_export else "cache_dir: s3://bucket/cache"
            fix = f"If it is a mounted bucket, name the bucket itself, as in {example}."
        elif error.errno in _NO_ROOM or (error.errno in _NO_ACCESS and is_ours):
            other = (
                "name another folder" if is_export else "set cache_dir or JPD_CACHE_DIR to a writable folder"
            )
            fix = f"Make room, or {other}."
        else:
            raise
        key = "--export" if is_export else "cache_dir"
        raise CacheError(f"{key}: cannot write {subject} to {folders[0]} ({error}). {fix}") from error


def _is_in_unfinished_export(folder: str) -> bool:
    """A source's folder serves as its cache while an export is written."""
    return any(
        os.path.exists(os.path.join(top, CLAIM)) and not os.path.exists(os.path.join(top, CONFIG))
        for top in (folder, os.path.dirname(folder))
    )
