"""Opens HDF5 files in h5py, wherever they are stored."""

import contextlib
import errno
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jax_pretrain_data._src.core.errors import ConfigError, DataError
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import refuse_other_kind

if TYPE_CHECKING:
    import h5py


def damaged(file: File, what: str) -> DataError:
    return DataError(f"{file.path}: {what}. The file is cut off or damaged: copy or write it again.")


@contextlib.contextmanager
def open_hdf5(file: File) -> Iterator["h5py.File"]:
    """The file in h5py. What h5py raises within the block becomes a `DataError`, I/O failures aside."""
    import h5py

    with file.open() as stream:
        try:
            with h5py.File(stream, "r") as opened:
                yield opened
        except (OSError, LookupError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            failed = isinstance(error, OSError) and (
                type(error) is not OSError or error.errno not in (None, errno.EINVAL)
            )
            if failed or isinstance(error, ConfigError | DataError):
                raise
            refuse_other_kind(file, "bert_hdf5")
            raise damaged(file, f"HDF5 cannot read it ({error})") from error
