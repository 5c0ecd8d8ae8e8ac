"""Loads the tokenizer that the `tokenizer` key names: Hugging Face's, SentencePiece's, or `bytes`."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import run_error
from jax_pretrain_data._src.storage.file_kinds import pointer_problem
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.controls import ALIAS, Controls
from jax_pretrain_data._src.text.options import Tokenizer
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizers.huggingface import HuggingFaceEncoder
from jax_pretrain_data._src.text.tokenizers.sentence_piece import SentencePieceEncoder

# Llama 2 and Llama 3 both call theirs `tokenizer.model`, so only the first bytes tell these two apart.
_SENTENCEPIECE = re.compile(rb"(?!\s*\{)\n.\n", re.DOTALL)  # the protobuf tags of its first piece
_TIKTOKEN = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* [0-9]+\r?\n")  # a token in base64, and its rank


def load_tokenizer(
    options: Tokenizer, files: FileSystem | None = None, *, for_images: bool = False
) -> Encoder:
    """Loads a tokenizer. With `for_images`, the chat template of the model's processor wins over its own."""
    files, path = files or FileSystem(), os.path.expanduser(options.path)
    if path == "bytes":
        return ByteEncoder(options, files)
    if not path.endswith(".json") and (file := files.file(path)):
        head = file.read(0, min(file.size, 1024))
        if _SENTENCEPIECE.match(head):
            return SentencePieceEncoder(options, files, for_images=for_images)
        if _TIKTOKEN.match(head):
            raise run_error(
                f"tokenizer.path: {path} is a tiktoken file, which lacks the pattern and the special tokens "
                "that also decide the ids. Name the model's tokenizer.json. To make one, install "
                "transformers and blobfile, and pass the model's `tiktoken.Encoding` to "
                "transformers.integrations.tiktoken.convert_tiktoken_to_fast(encoding, 'my_tokenizer')."
            )
        if problem := pointer_problem(head):
            raise run_error(f"tokenizer.path: {path}: {problem}")
    return HuggingFaceEncoder(options, files, for_images=for_images)


class ByteEncoder(Encoder):
    """The tokenizer `bytes`: an id for each byte of UTF-8, and three control tokens."""

    _CONTROLS = Controls({"<eos>": 256, "<bos>": 257, "<mask>": 258})

    def encode_aliased(self, texts: list[str]) -> list[np.ndarray]:
        def encode(text: str) -> np.ndarray:
            runs = [
                np.array([int(run)], np.int32) if i % 2 else np.frombuffer(run.encode(), np.uint8)
                for i, run in enumerate(ALIAS.split(text))
            ]
            return np.concatenate(runs, dtype=np.int32)

        return [encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        runs = (bytes([i]) if i < 256 else self.controls.names.get(i, f"<{i}>").encode() for i in ids)
        return b"".join(runs).decode(errors="replace")

    def spellings(self) -> list[bytes]:
        return [bytes([token]) if token < 256 else b"" for token in range(self.vocab_size)]

    @property
    def _contents(self) -> list[Any]:
        return ["bytes"]

    @property
    def vocab_size(self) -> int:
        return 259

    @property
    def controls(self) -> Controls:
        return self._CONTROLS

    def special_id(self, role: str) -> int | None:
        return self.controls.ids.get(f"<{role}>")

    @property
    def added(self) -> tuple[list[int], list[int]]:
        return [], []
