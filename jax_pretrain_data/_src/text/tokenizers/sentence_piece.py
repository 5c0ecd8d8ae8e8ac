"""SentencePiece models, encoded by that library itself.

Tokens that transformers' settings add are written into the model. The library finds no control token in text,
so a text is split at their aliases, and the runs between are encoded one by one. "Piece" here is the
library's word for an entry of the vocabulary.
"""

import copy
import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.cores import usable_cores
from jax_pretrain_data._src.core.errors import ConfigError, import_extra, quoted, run_error
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.controls import ALIAS, Controls, alias
from jax_pretrain_data._src.text.options import Tokenizer
from jax_pretrain_data._src.text.tokenizers.encoder import ROLES, piece_bytes
from jax_pretrain_data._src.text.tokenizers.saved import AddedToken, SavedEncoder

# These classes of transformers add a start token unless their settings say otherwise.
_STARTING_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
_MOST_ADDED = 1 << 20


class SentencePieceEncoder(SavedEncoder):
    def __init__(self, options: Tokenizer, files: FileSystem, *, for_images: bool) -> None:
        super().__init__(options, files, for_images=for_images)
        self._proto, self._bare = _load(self._stored.definition, str(options.path))
        if self._settings.get("do_lower_case") is True:
            raise self._contradiction("it keeps capitals, but do_lower_case is true")
        if self._settings.get("add_prefix_space") is False and self._proto.normalizer_spec.add_dummy_prefix:
            raise self._contradiction("it starts a text with a space, but add_prefix_space is false")
        self._new_tokens = [token for token in self._listed_tokens if self._is_new(token)]
        self._processor = self._with_new_tokens() if self._new_tokens else self._bare
        self._stripping = {token.id: token for token in self._listed_tokens if token.lstrip or token.rstrip}
        self._words = {token.content: token.id for token in self._new_tokens if not token.special}

    def _is_new(self, token: AddedToken) -> bool:
        """Whether the model lacks this token, or takes a special one for text."""
        bare = self._bare
        own = bare.piece_to_id(token.content)
        is_known = bare.id_to_piece(own) == token.content
        if (is_known and token.id != own) or token.id > len(bare) + _MOST_ADDED:
            raise self._contradiction(f"{quoted(token.content)} cannot have the id {token.id}")
        return not is_known or (token.special and not (bare.is_control(own) or bare.is_unknown(own)))

    def _with_new_tokens(self) -> Any:
        pieces, kinds = self._proto.pieces, self._proto.SentencePiece
        for token in self._new_tokens:
            while len(pieces) <= token.id:
                pieces.add(piece=f"<unused {len(pieces)}>", type=kinds.CONTROL)
            piece = pieces[token.id]
            piece.piece, piece.type = token.content, kinds.CONTROL if token.special else kinds.USER_DEFINED
        try:
            return _processor_of(self._proto)
        except (RuntimeError, ValueError) as error:  # such as one token with two ids
            raise self._contradiction(str(error)) from None

    def _contradiction(self, cause: str) -> ConfigError:
        return run_error(
            f"tokenizer.path: the settings beside {self.options.path} do not fit that model ({cause}). "
            "Name the model's tokenizer.json. For the file's own ids, copy it to a folder of its own."
        )

    def encode_aliased(self, texts: list[str]) -> list[np.ndarray]:
        split = [self._split(text) for text in texts]
        threads = usable_cores()
        firsts = self._processor.encode([parts[0] for parts in split], out_type=int, num_threads=threads)
        others = [run for parts in split for run in parts[2::2]]
        runs = iter(self._continuing.encode(others, out_type=int, num_threads=threads) if others else ())
        for ids, parts in zip(firsts, split, strict=True):
            for token in parts[1::2]:
                ids += [int(token), *next(runs)]
        return [np.array(ids, np.int32) for ids in firsts]

    def _split(self, text: str) -> list[str]:
        """Runs of text, with the id of a control token or an added token between each two."""
        if self._words:
            text = self._word_or_alias.sub(
                lambda it: alias(self._words[it[0]]) if it[1] is None else it[0], text
            )
        parts = ALIAS.split(text)
        for place in range(1, len(parts), 2) if self._stripping else ():
            if token := self._stripping.get(int(parts[place])):
                parts[place - 1] = parts[place - 1].rstrip() if token.lstrip else parts[place - 1]
                parts[place + 1] = parts[place + 1].lstrip() if token.rstrip else parts[place + 1]
        return parts

    @functools.cached_property
    def _word_or_alias(self) -> re.Pattern[str]:
        longest_first = sorted(self._words, key=len, reverse=True)
        return re.compile("|".join([ALIAS.pattern, *map(re.escape, longest_first)]))

    @property
    def _joins_runs(self) -> bool:
        """Whether text after a control token goes without the space that starts a text (`legacy: false`)."""
        return self._settings.get("legacy") is False and self._proto.normalizer_spec.add_dummy_prefix

    @functools.cached_property
    def _continuing(self) -> Any:
        """The processor for text after a control token."""
        if not self._joins_runs:
            return self._processor
        proto = copy.deepcopy(self._proto)
        proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
        return _processor_of(proto)

    def saved_files(self) -> dict[str, bytes]:
        return {"spiece.model": self._stored.definition} | self._stored.beside()

    def decode(self, ids: Sequence[int]) -> str:
        names = self.controls.names
        runs = itertools.groupby(map(int, ids), lambda token: token in names or token >= self.vocab_size)
        return "".join(
            "".join(names.get(token, f"<{token}>") for token in run)
            if is_named
            else self._processor.decode([*run])
            for is_named, run in runs
        )

    def spellings(self) -> list[bytes]:
        processor, special = self._processor, self.special_ids
        return [
            b"" if token in special else piece_bytes(piece, byte_fallback=processor.is_byte(token))
            for token, piece in enumerate(processor.id_to_piece(list(range(self.vocab_size))))
        ]

    @functools.cached_property
    def _model(self) -> list[Any]:
        return ["sentencepiece", hashlib.blake2b(self._stored.definition).hexdigest()]

    @functools.cached_property
    def _additions(self) -> dict[str, Any]:
        replaced = {role for role in ("bos", "eos") if getattr(self.options, f"{role}_id") is not None}
        roles = {role: self.special_id(role) for role in self._roles if role not in replaced}
        additions = {
            "start": "bos" not in replaced and self.added[0],
            "roles": {role: token for role, token in roles.items() if token != self._models_id(role)},
            "added": self._new_tokens,
            "stripping": list(self._stripping.values()),
            "joins_runs": self._joins_runs,
        }
        return {key: value for key, value in additions.items() if value}

    @property
    def _changes_documents(self) -> bool:
        changes_ends = "start" in self._additions or "eos" in self._additions.get("roles", ())
        return changes_ends or any(not new.special or new.id < len(self._bare) for new in self._new_tokens)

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
        if not isinstance(name := self._named(role), str):
            return self._models_id(role)
        token = self._processor.piece_to_id(name)
        return token if self._processor.id_to_piece(token) == name else None

    def _models_id(self, role: str) -> int | None:
        bare = self._bare
        if role == "mask":
            return min(
                {bare.piece_to_id(name) for name in ("[MASK]", "<mask>")} - {bare.unk_id()}, default=None
            )
        token = getattr(bare, f"{role}_id")() if role in ROLES else -1
        return token if token >= 0 else None

    @property
    def added(self) -> tuple[list[int], list[int]]:
        if (starts := self._settings.get("add_bos_token")) is None:
            starts = str(self._settings.get("tokenizer_class")).startswith(_STARTING_CLASSES)
        start = self.special_id("bos") if starts else None
        return [] if start is None else [start], []


def _processor_of(proto: Any) -> Any:
    library = import_extra("sentencepiece", "sentencepiece")
    return library.SentencePieceProcessor(model_proto=proto.SerializeToString())


def _load(stored: bytes, path: str) -> tuple[Any, Any]:
    """The model as a protocol buffer, and its processor."""
    library = import_extra("sentencepiece", "sentencepiece")
    schema = import_extra("sentencepiece.sentencepiece_model_pb2", "sentencepiece")
    from google.protobuf.message import DecodeError

    try:
        # The library takes a file that is cut between two pieces for a smaller model without a normaliser.
        if (proto := schema.ModelProto.FromString(stored)).HasField("normalizer_spec"):
            return proto, library.SentencePieceProcessor(model_proto=stored)
    except (DecodeError, RuntimeError, ValueError):
        pass
    raise run_error(
        f"tokenizer.path: {path} is a SentencePiece model, but cut off or damaged. Copy it again."
    )
