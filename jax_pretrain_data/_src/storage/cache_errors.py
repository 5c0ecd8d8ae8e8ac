"""What to tell the user when the cache cannot be written."""

import contextlib
import errno
from collections.abc import Iterator

from jax_pretrain_data._src.errors import ConfigError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_NO_ACCESS = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST)
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP)


class CacheError(ConfigError):
    """An entry may not or cannot be stored."""

    _is_complete = True


@contextlib.contextmanager
def explaining_write_failures(subject: str, *folders: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # The block also reads data, to which access can be denied as well.
        path = str(error.filename)
        is_ours = any(path.startswith(folder) or folder.startswith(path) for folder in folders)
        if error.errno in _UNSUPPORTED and (is_ours or error.filename is None):
            fix = "If it is a mounted bucket, name the bucket itself, as in cache_dir: s3://bucket/cache."
        elif error.errno in _NO_ROOM or (error.errno in _NO_ACCESS and is_ours):
            fix = "Make room, or set cache_dir or JPD_CACHE_DIR to a writable folder."
        else:
            raise
        raise CacheError(f"cache_dir: cannot write {subject} to {folders[0]} ({error}). {fix}") from error
