"""`kind: count_bytes`: the size of each target in the text, from which a loss becomes bits per byte."""

import dataclasses
import unicodedata

import numpy as np

from jax_pretrain_data._src.core.checks import Checks
from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.core.spec import Batch, Spec, standard
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.text.controls import alias
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.transforms.base import BatchTransform, Bound, TransformContext, require_tokens

# Tokens must spell each of these exactly. Normalisers change case, spaces, quotes or look-alikes.
_PROBES = (
    "The Tide, ``twice'' a day: 12.5%",
    "a  b \n\n\tc \r\n",
    "Größe, Ωμέγα, Привет, مرحبا, हिन्दी, 日本語, 한국어",
    "ﬁ ① \uff21 \u2019\u00a0\u200b…",
    "🙂 👩\u200d🔬 𓀀",
)
_DECOMPOSED = unicodedata.normalize("NFD", "café")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CountBytes(BatchTransform):
    """Adds `target_bytes`, the UTF-8 bytes of each trained target, for bits per byte.

    It follows `next_token`. Control tokens have no bytes.
    """

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        require_tokens(spec, "input_ids", "targets", "loss_weights", fix="Put next_token first.")
        if spec.objective == "masked":
            raise ConfigError(
                "kind: count_bytes needs the targets of next_token, not masked ones. Remove it."
            )
        if (encoder := context.encoder) is None:
            raise ConfigError("kind: count_bytes needs the run's tokenizer. Set tokenizer.path.")
        spellings = encoder.spellings()
        _check(encoder, spellings, context.checks)
        sizes = np.array([len(spelling) for spelling in spellings], np.int32)
        has_space = np.array([spelling.startswith(b" ") for spelling in spellings])
        adds_space = _adds_space(encoder, spellings)

        def count(batch: Batch) -> Batch:
            ids, targets = (np.ascontiguousarray(batch[name], np.int32) for name in ("input_ids", "targets"))
            weights = np.ascontiguousarray(batch["loss_weights"], np.float32)
            out = buffers.empty(targets.shape, np.int32)
            _count(ids, targets, weights, sizes, has_space, adds_space, out)
            return {"target_bytes": out}

        return Bound(spec.with_fields(standard("target_bytes")), count)


def _spelt(text: str, encoder: Encoder, spellings: list[bytes]) -> str:
    """What the tokens of `text` spell."""
    (ids,) = encoder.encode_aliased([text])
    return b"".join(spellings[token] for token in ids).decode(errors="replace")


def _check(encoder: Encoder, spellings: list[bytes], checks: Checks) -> None:
    for text in (*_PROBES, _DECOMPOSED):
        if (spelt := _spelt(text, encoder, spellings).removeprefix(" ")) == text:
            continue
        if spelt != unicodedata.normalize("NFC", text):
            raise ConfigError(
                f"kind: count_bytes needs tokens that say their bytes, but {encoder.options.path} makes "
                f"{quoted(spelt)} of {quoted(text)}. Remove it, or use a tokenizer that changes no text."
            )
        checks.report(
            "normalized_bytes",
            f"count_bytes: {encoder.options.path} joins letters with their accents (NFC), so text that is "
            "stored otherwise would count as fewer bytes than it has.",
        )


def _adds_space(encoder: Encoder, spellings: list[bytes]) -> np.ndarray:
    """For each id, whether the text after it is given a space that it does not have, as by SentencePiece."""
    adds = np.zeros(len(spellings), bool)
    if _spelt("a", encoder, spellings) == " a":
        for token in encoder.controls.names:
            starts_text = token in (encoder.bos_id, encoder.eos_id)
            adds[token] = starts_text or _spelt(alias(token) + "a", encoder, spellings) == " a"
    return adds


@kernel
def _count(
    ids: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    has_space: np.ndarray,
    adds_space: np.ndarray,
    out: np.ndarray,
) -> None:
    """An id beyond the tokenizer's, such as a sentinel that the config names, is a control token."""
    for row in range(out.shape[0]):
        for i in range(out.shape[1]):
            token, target, size = ids[row, i], targets[row, i], 0
            if weights[row, i] != 0 and 0 <= target < len(sizes):
                size = sizes[target]
                if 0 <= token < len(sizes) and adds_space[token] and has_space[target]:
                    size -= 1
            out[row, i] = size
