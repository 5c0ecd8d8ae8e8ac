"""What a loader's batches ask of a model."""

import contextlib
import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

import jax_pretrain_data as jpd

Batch = Mapping[str, jax.Array]

OBJECTIVES = ("causal", "masked", "contrastive", "preference")
POOLED = 3  # At native resolution, a placeholder stands for a square of this many patches a side.

_TOKEN_FIELDS = ("input_ids", "segment_ids", "positions", "targets", "loss_weights")
_CONTRASTIVE_FIELDS = ("images", "input_ids", "segment_ids")
_SURVEYED_STEPS = 4
_SMALLEST_VOCABULARY = 512  # Holds the byte tokenizer's special ids, which the first batches may lack.


class UnfitRun(ValueError):
    """The flags, the batches and the checkpoint do not fit together."""


@dataclasses.dataclass(frozen=True)
class Task:
    objective: str
    vocab_size: int
    next_sentence: bool = False
    image_tokens: int = 0  # placeholders an image, if conversations have images
    has_patches: bool = False  # whether those keep their resolution, so that `image_tokens` is the most

    def check(self, batch: Batch) -> None:
        """Refuses a batch that the model cannot take. JAX itself never raises on an index out of range."""
        _require_fields(batch, self.objective)
        if (largest := int(_largest_id(batch))) >= self.vocab_size:
            raise UnfitRun(
                f"--vocab_size: the model has {self.vocab_size:,} tokens, but a batch holds the id "
                f"{largest:,}. Set it to the size of the tokenizer's vocabulary."
            )


def infer_task(loader: jpd.Loader, objective: str | None = None, vocab_size: int | None = None) -> Task:
    """Fills in what is not given from the run's first batches, which every host and every restart share."""
    spec = loader.spec()
    if objective is None and "pair_mask" in spec:
        objective = "preference"
    if objective is None and "images" in spec and "image_indices" not in spec:
        objective = "contrastive"
    _require_fields(spec, objective or "causal")
    batches = []
    with contextlib.suppress(IndexError):
        for step in range(0 if objective and vocab_size else _SURVEYED_STEPS):
            batches.append(loader.batch(step))
    if objective is None:
        objective = "causal" if sum(int(_votes_for_causal(batch)) for batch in batches) >= 0 else "masked"
    if vocab_size is None:
        largest = max(int(_largest_id(batch)) for batch in batches)
        vocab_size = max(_SMALLEST_VOCABULARY, 1 << largest.bit_length())
    task = Task(objective, vocab_size, objective == "masked" and "next_sentence_labels" in spec)
    if "image_indices" not in spec:
        return task
    if "patches" in spec:
        return dataclasses.replace(
            task, image_tokens=spec["patches"].shape[-2] // POOLED**2, has_patches=True
        )
    return dataclasses.replace(task, image_tokens=int(_image_tokens(loader.warmup_batch())))


def _require_fields(fields: Mapping[str, object], objective: str) -> None:
    needed, fix = _TOKEN_FIELDS, "Add a next_token or mask_tokens transform"
    if objective == "contrastive":
        needed, fix = _CONTRASTIVE_FIELDS, "Add the decode_image and tokenize_text transforms"
    elif objective == "preference":
        needed, fix = (*_TOKEN_FIELDS, "pair_mask"), "Set the source's `pairs`, add a next_token transform"
    elif "image_indices" in fields:
        pixels = "patches" if "patches" in fields else "images"
        needed, fix = (*_TOKEN_FIELDS, pixels), "Add the next_token and decode_image transforms"
    if missing := [name for name in needed if name not in fields]:
        raise UnfitRun(
            f"The trainer needs {', '.join(missing)}, but these batches have {', '.join(sorted(fields))}. "
            f"{fix}, and remove any convention, since it renames fields."
        )


@jax.jit
def _largest_id(batch: Batch) -> jax.Array:
    return jnp.maximum(batch["input_ids"], batch.get("targets", 0)).max()


@jax.jit
def _image_tokens(batch: Batch) -> jax.Array:
    return (batch["image_indices"] >= 0).sum() // batch["image_mask"].sum()


@jax.jit
def _votes_for_causal(batch: Batch) -> jax.Array:
    """How many more trained targets equal the next token of their segment than differ from it."""
    order = jnp.lexsort((batch["positions"], batch["segment_ids"]))  # undoes a sequence_layout
    ids, segments, _, targets, weights = (jnp.take_along_axis(batch[n], order, -1) for n in _TOKEN_FIELDS)
    has_vote = (weights[..., :-1] > 0) & (segments[..., :-1] == segments[..., 1:])
    return jnp.where(targets[..., :-1] == ids[..., 1:], 1, -1).sum(where=has_vote)
