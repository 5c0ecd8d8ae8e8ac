"""Losses as sums, to be divided once by the weights of the whole global batch.

A mean of means would overweight the shards and accumulation steps with few targets, and give 0 / 0
on those with none.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from training.model import Model
from training.task import Batch


class Tally(NamedTuple):
    """One head's weighted sums. They add up across shards, accumulation steps and batches."""

    loss: jax.Array
    correct: jax.Array
    weight: jax.Array
    bytes: jax.Array  # of the targets' text, with the count_bytes transform; 0 without


def weights(head: str, batch: Batch) -> jax.Array:
    """How much each of a head's predictions counts. Padding and filler rows count for nothing."""
    if head == "token":
        return batch["loss_weights"]
    if head == "preference":
        return batch["pair_mask"].astype(jnp.float32)
    if head == "next_sentence":
        return ((batch["next_sentence_labels"] >= 0) & batch["row_mask"][..., None]).astype(jnp.float32)
    return batch["row_mask"].astype(jnp.float32)


def tally(model: Model, batch: Batch) -> dict[str, Tally]:
    """The sums of each head, over rows without an accumulation axis."""
    return jax.tree.map(jnp.sum, tally_rows(model, batch))


def tally_rows(model: Model, batch: Batch) -> dict[str, Tally]:
    """The same for each row."""
    tallies = {}
    for head, logits in model(batch).items():
        if head == "contrastive":
            loss, correct = contrast(logits, batch)
        elif head == "preference":
            loss, correct = -jax.nn.log_sigmoid(logits), logits > 0
        else:
            labels = batch["targets"] if head == "token" else jnp.maximum(batch["next_sentence_labels"], 0)
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            correct = logits.argmax(-1) == labels
            if head == "token" and "teacher_logits" in batch:
                loss = distil(logits, batch)
        weight = weights(head, batch)
        sizes = batch.get("target_bytes", 0) if head == "token" else 0
        terms = (loss * weight, correct * weight, weight, sizes * weight)
        tallies[head] = Tally(*(term.sum(tuple(range(1, term.ndim))) for term in terms))
    return tallies


def distil(logits: jax.Array, batch: Batch) -> jax.Array:
    """Each token's KL divergence from a teacher's top k. A token's own entry predicts the next token."""
    student = jnp.take_along_axis(jax.nn.log_softmax(logits), batch["teacher_ids"], -1)
    teacher = jax.nn.softmax(batch["teacher_logits"].astype(jnp.float32))
    return optax.kl_divergence(student, teacher)


def contrast(logits: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Each row's loss, image to text and back, and whether its image's best text is a positive.

    A row's positives are itself and the rows of its class. Class 0 means that it has none.
    """
    real = batch["row_mask"]
    positive = jnp.eye(len(real), dtype=bool)
    if (classes := batch.get("class_ids")) is not None:
        positive |= (classes[:, None] == classes) & (classes != 0) & real
    labels = positive / positive.sum(-1, keepdims=True)
    to_text, to_image = (jnp.where(real, scores, -1e9) for scores in (logits, logits.T))
    loss = (optax.softmax_cross_entropy(to_text, labels) + optax.softmax_cross_entropy(to_image, labels)) / 2
    return loss, jnp.take_along_axis(positive, to_text.argmax(-1, keepdims=True), -1)[:, 0]
