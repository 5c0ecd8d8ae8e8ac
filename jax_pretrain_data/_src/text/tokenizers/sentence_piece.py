"""SentencePiece models, through that library itself."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.errors import import_extra, run_error
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.controls import ALIAS, Controls
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizers.tokenizer import Tokenizer


class SentencePieceEncoder(Encoder):
    def __init__(self, options: Tokenizer, files: FileSystem, file: File) -> None:
        super().__init__(options, files)
        if options.revision is not None:
            raise run_error(
                f"tokenizer.revision: it is for a Hub name, but {file.path} is a file. Remove it."
            )
        stored = self._stored = file.read(0, file.size)
        self._hash, self._processor = hashlib.blake2b(stored).hexdigest(), _load(stored, file.path)

    def _encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        # The library finds no control token in text, so the runs between them are encoded one by one.
        split = [ALIAS.split(text) for text in texts]
        runs = iter(self._processor.encode([run for parts in split for run in parts[::2]], out_type=int))

        def joined(parts: list[str]) -> np.ndarray:
            ids = next(runs)
            for control in parts[1::2]:
                ids += [int(control), *next(runs)]
            return np.array(ids, np.int32)

        return [joined(parts) for parts in split]

    def saved_files(self) -> dict[str, bytes]:
        return {"spiece.model": self._stored}

    def decode(self, ids: Sequence[int]) -> str:
        names = self.controls.names
        runs = itertools.groupby(map(int, ids), lambda token: token in names or token >= self.vocab_size)
        return "".join(
            "".join(names.get(token, f"<{token}>") for token in run)
            if is_named
            else self._processor.decode([*run])
            for is_named, run in runs
        )

    @property
    def _contents(self) -> list[Any]:
        return ["sentencepiece", self._hash]

    @functools.cached_property
    def vocab_size(self) -> int:
        return self._processor.get_piece_size()

    @functools.cached_property
    def controls(self) -> Controls:
        processor = self._processor
        ids = filter(processor.is_control, range(self.vocab_size))
        return Controls({processor.id_to_piece(token): token for token in ids})

    @property
    def special_ids(self) -> frozenset[int]:
        return super().special_ids | {self._processor.unk_id()}

    def special_id(self, role: str) -> int | None:
        processor = self._processor
        if role == "mask":
            found = {processor.piece_to_id(name) for name in ("[MASK]", "<mask>")} - {processor.unk_id()}
            return min(found, default=None)
        token = getattr(processor, f"{role}_id", lambda: -1)()
        return token if token >= 0 else None

    @property
    def added(self) -> tuple[list[int], list[int]]:
        return [], []


def _load(stored: bytes, path: str) -> Any:
    library = import_extra("sentencepiece", "sentencepiece")
    schema = import_extra("sentencepiece.sentencepiece_model_pb2", "sentencepiece")
    from google.protobuf.message import DecodeError

    try:
        # The library takes a file that is cut between two pieces for a smaller model without a normaliser.
        if schema.ModelProto.FromString(stored).HasField("normalizer_spec"):
            return library.SentencePieceProcessor(model_proto=stored)
    except (DecodeError, RuntimeError, ValueError):
        pass
    raise run_error(
        f"tokenizer.path: {path} is a SentencePiece model, but cut off or damaged. Copy it again."
    )
