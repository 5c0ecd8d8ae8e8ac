"""Tokenizers in Hugging Face's `tokenizer.json` format, on either major version of `tokenizers`.

The definition is compiled twice, each time only when needed: with its control tokens renamed to their aliases
(see `controls`) for encoding, and as it is for decoding. A start from a prepared cache compiles neither.
"""

import codecs
import functools
import hashlib
import importlib.metadata
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError, logger, run_error
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.text.controls import Controls, alias
from jax_pretrain_data._src.text.tokenizers.encoder import piece_bytes
from jax_pretrain_data._src.text.tokenizers.files import DEFINITION
from jax_pretrain_data._src.text.tokenizers.saved import AddedToken, SavedEncoder

# A byte-level vocabulary writes each printable byte as itself, and the others as the characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100))


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[Any] | None = None


class _Added(msgspec.Struct):
    id: int
    content: str


class _Outline(msgspec.Struct):
    """What every start needs of a `tokenizer.json`: not the merges, which are most of the file."""

    model: _Model
    added_tokens: list[_Added] | None = None


class HuggingFaceEncoder(SavedEncoder):
    _has_warned_of_speed = False

    def _parsed(self) -> dict[str, Any]:
        definition = self._stored.parse(DEFINITION)
        if not isinstance(definition.get("model"), dict):
            raise run_error(f"tokenizer.path: {self.options.path} has no 'model'. Name a tokenizer.json.")
        return definition

    @functools.cached_property
    def _size_and_further_tokens(self) -> tuple[int, list[AddedToken]]:
        """How many ids `tokenizer.json` has, and the tokens that only the settings list."""
        try:
            stored = self._stored.definition.removeprefix(codecs.BOM_UTF8)
            outline = msgspec.json.decode(stored, type=_Outline)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            self._parsed()  # Its errors are the plainer ones.
            raise self._not_a_tokenizer(error) from None
        vocabulary = outline.model.vocab or []
        added = {token.content: token.id for token in outline.added_tokens or ()}
        last = max(vocabulary.values()) if isinstance(vocabulary, dict) else len(vocabulary) - 1
        size = max([last, *added.values()]) + 1
        further = [token for token in self._listed_tokens if token.id >= size and token.content not in added]
        # As in transformers, they get the next ids.
        return size, [token._replace(id=id_) for id_, token in enumerate(further, size)]

    def _not_a_tokenizer(self, error: Exception) -> ConfigError:
        return run_error(f"tokenizer.path: {self.options.path} is not a tokenizer: {error}")

    @functools.cached_property
    def _definition(self) -> dict[str, Any]:
        definition, (_, further) = self._parsed(), self._size_and_further_tokens
        # Preset padding, truncation or dropout would change documents without a word.
        definition.update(padding=None, truncation=None)
        # A character of the alphabet, such as "!" made the pad token, must stay text.
        vocabulary = definition["model"].get("vocab") or ()
        alphabet = vocabulary if isinstance(vocabulary, dict) else {piece for piece, _ in vocabulary}
        definition["added_tokens"] = [
            token
            for token in definition.get("added_tokens") or ()
            if not (token.get("special") and len(token["content"]) == 1 and token["content"] in alphabet)
        ] + [token._asdict() | {"normalized": False, "single_word": False} for token in further]
        if "dropout" in definition["model"]:
            definition["model"]["dropout"] = None
        return definition

    def _compile(self, definition: dict[str, Any]) -> Any:
        import tokenizers

        try:
            tokenizer = tokenizers.Tokenizer.from_str(msgspec.json.encode(definition).decode())
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # The library raises nothing narrower.
            raise self._not_a_tokenizer(error) from None

    @functools.cached_property
    def _original(self) -> Any:
        return self._compile(self._definition)

    @functools.cached_property
    def _renamed(self) -> Any:
        return self._compile(_with_aliases(self._definition, self.controls))

    def encode_aliased(self, texts: list[str]) -> list[np.ndarray]:
        tokenizer = self._renamed
        encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)  # 0.x: without offsets
        return _ids(encode(texts, add_special_tokens=False))

    def expect(self, size: int) -> None:
        version = importlib.metadata.version("tokenizers") if size >= LIMITS.slow_tokenizer_bytes else ""
        if version.startswith("0.") and not self._has_warned_of_speed:
            self._has_warned_of_speed = True
            logger.warning(
                "tokenizers %s is about 14 times slower than 1.0. transformers may be holding it back. "
                "Run `jax-pretrain-data prepare` in an environment of its own: the cache serves both.",
                version,
            )

    def saved_files(self) -> dict[str, bytes]:
        return {DEFINITION: self._stored.definition} | self._stored.beside()

    def decode(self, ids: Sequence[int]) -> str:
        text = self._original.decode(list(ids), skip_special_tokens=False)
        suffix = self._definition["model"].get("end_of_word_suffix")  # CLIP's own decoder leaves it in.
        return text.replace(suffix, " ") if suffix else text

    def spellings(self) -> list[bytes]:
        definition, spellings = self._definition, [b""] * self.vocab_size
        steps = msgspec.json.encode([definition.get("normalizer"), definition.get("pre_tokenizer")])
        is_byte_level, model = b'"type":"ByteLevel"' in steps, definition["model"]
        if not isinstance(vocabulary := model.get("vocab") or {}, dict):
            vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
        for piece, token in vocabulary.items():
            if is_byte_level:  # An entry with other characters is an added token, or never used.
                spellings[token] = piece.translate(_UNPRINTABLE).encode("latin-1", errors="ignore")
            else:
                spellings[token] = piece_bytes(piece, byte_fallback=bool(model.get("byte_fallback")))
        for added in definition["added_tokens"]:
            text = "" if added.get("special") else added["content"]
            spellings[added["id"]] = (
                text.encode() if is_byte_level else piece_bytes(text, byte_fallback=False)
            )
        return spellings

    @functools.cached_property
    def _model(self) -> list[Any]:
        named = {role: token for role in self._roles if (token := self._named(role)) is not None}
        return [hashlib.blake2b(self._stored.definition).hexdigest(), named]

    @property
    def _additions(self) -> dict[str, Any]:
        _, further = self._size_and_further_tokens
        return {"added": further} if further else {}

    @property
    def _changes_documents(self) -> bool:
        _, further = self._size_and_further_tokens
        return not all(token.special for token in further)

    @property
    def _former_templates(self) -> dict[str, str]:
        return super()._former_templates or self._tokenizers_templates()

    @property
    def vocab_size(self) -> int:
        size, further = self._size_and_further_tokens
        return size + len(further)

    @functools.cached_property
    def controls(self) -> Controls:
        added = self._definition["added_tokens"]
        return Controls({token["content"]: token["id"] for token in added if token.get("special")})

    def _named(self, role: str) -> str | int | None:
        """The token for `role`, by text or id, from the first of the tokenizer's files that names it."""
        if (token := super()._named(role)) is None:
            token = self._stored.parse("config.json").get(f"{role}_token_id")
        return token if isinstance(token, str) or (isinstance(token, int) and token >= 0) else None

    def special_id(self, role: str) -> int | None:
        token, ids = self._named(role), self.controls.ids
        if token is None and role == "mask":
            return ids.get("[MASK]", ids.get("<mask>"))
        if isinstance(token, str):
            return self._renamed.token_to_id(alias(ids[token]) if token in ids else token)
        return token

    @functools.cached_property
    def added(self) -> tuple[list[int], list[int]]:
        text = self.encode_aliased(["a"])[0].tolist()
        whole = _ids(self._renamed.encode_batch(["a"]))[0].tolist()
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(text)] == text)
        return whole[:start], whole[start + len(text) :]


def _ids(encodings: Sequence[Any]) -> list[np.ndarray]:
    if encodings and hasattr(encodings[0], "ids_dlpack"):  # 1.x: without a Python integer for each token
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
    return [np.array(encoding.ids, np.int32) for encoding in encodings]


def _with_aliases(definition: dict[str, Any], controls: Controls) -> dict[str, Any]:
    """The tokenizer with its control tokens renamed.

    The library's `encode_special_tokens` is not enough: it holds for a whole text, and a model that
    has `</s>` in its vocabulary, such as T5's, still finds it there.
    """
    names = {name: alias(token) for name, token in controls.ids.items()}
    model = dict(definition["model"])
    if isinstance(vocabulary := model.get("vocab"), dict):
        model["vocab"] = renamed = dict(vocabulary)
        renamed |= {names[name]: renamed.pop(name) for name in names if name in vocabulary}
    elif vocabulary:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in vocabulary]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if controls.spelt_in(_results_of(model.get("merges") or [""])):
        pairs = ((merge, merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"])
        model["merges"] = [merge for merge, pair in pairs if names.keys().isdisjoint([*pair, "".join(pair)])]
    exact = {"normalized": False, "single_word": False}  # An alias that failed to match would become text.
    added = [
        token | exact | {"content": names[token["content"]]} if token["content"] in names else token
        for token in definition["added_tokens"]
    ]
    return definition | {"model": model, "added_tokens": added}


def _results_of(merges: list[Any]) -> str:
    """All that the merges make, as one text. Searching that is far quicker than going through them."""
    if isinstance(merges[0], str):
        return "\0".join(merges).replace(" ", "")
    return "\0".join(map("".join, merges))
