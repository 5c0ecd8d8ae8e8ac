"""Loads the tokenizer that the `tokenizer` key names."""

import os
import re

from jax_pretrain_data._src.core.errors import run_error
from jax_pretrain_data._src.storage.contents.signatures import pointer_problem
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.tokenizers.byte_encoder import ByteEncoder
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizers.huggingface import HubEncoder
from jax_pretrain_data._src.text.tokenizers.sentence_piece import SentencePieceEncoder
from jax_pretrain_data._src.text.tokenizers.tokenizer import Tokenizer

# Llama 2 and Llama 3 both call theirs `tokenizer.model`, so only the first bytes tell these two apart.
_SENTENCEPIECE = re.compile(rb"(?!\s*\{)\n.\n", re.DOTALL)  # the protobuf tags of its first piece
_TIKTOKEN = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* [0-9]+\r?\n")  # a token in base64, and its rank


def load_tokenizer(
    options: Tokenizer, files: FileSystem | None = None, *, for_images: bool = False
) -> Encoder:
    """With `for_images`, the chat template of the model's processor wins over the tokenizer's."""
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
    return HubEncoder(options, files, for_images=for_images)
