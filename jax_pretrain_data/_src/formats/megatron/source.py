"""`format: megatron`."""

import dataclasses
import os
from collections.abc import Iterable, Sequence

import numpy.typing as npt

from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.megatron.corpus import find_corpora
from jax_pretrain_data._src.formats.megatron.writer import write_corpus
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.settings import Storage


@dataclasses.dataclass(frozen=True, kw_only=True)
class Megatron(Format):
    """Tokenised documents in Megatron's `.bin` and `.idx` files, read in place. `path` is their prefix."""

    def shards(self, files: FileSystem) -> Sequence[Shard]:
        return find_corpora(files, self.path)

    @staticmethod
    def write(
        prefix: str | os.PathLike[str],
        documents: Iterable[npt.ArrayLike],
        *,
        overwrite: bool = False,
        storage: Storage | None = None,
    ) -> None:
        """Writes `<prefix>.bin` and `<prefix>.idx`, in bounded memory.

        Tokens are stored as uint16 if they all fit, else as int32. Nothing appears at `prefix` until both
        files are complete, and a reader never finds tokens with another corpus's index.

        Args:
            documents: Arrays of token ids. Nothing is added, so each should end in its end token.
            overwrite: Whether an existing corpus may be replaced.
            storage: Credentials and endpoint, for a prefix in an object store.

        Raises:
            FileExistsError: If there is a corpus at `prefix`, unless `overwrite` is set.
        """
        write_corpus(FileSystem(storage), os.fspath(prefix), documents, overwrite)
