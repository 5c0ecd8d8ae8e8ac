"""Small transformers. Only `segment_ids` and `positions` tell them where a token is, never its index.

That is all it takes for packed rows, in any `sequence_layout`, to train as the records would alone.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from training.task import POOLED, Batch, Task

_PATCH = 16  # pixels a side
_BETA = 0.1  # how firmly DPO holds the policy to its reference


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    layers: int
    heads: int
    splash_mesh: Mesh | None = None  # If set, attention is splash on this mesh, and not dense.


Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # of queries, keys and values


def splash_attention(layout: Batch, mesh: Mesh, heads: int) -> Attend:
    """Only a TPU runs the kernel itself. Other devices interpret it, which is slow."""
    by_head = "model" if heads % mesh.shape["model"] == 0 else None
    tokens = layout["segment_ids"].shape[1] // mesh.shape["sequence"]
    return functools.partial(
        jpd.attention.splash,
        batch=layout,
        sharding=NamedSharding(mesh, PartitionSpec("data", "sequence", by_head)),
        tile=max(128, math.gcd(512, tokens)),
        interpret=jax.default_backend() != "tpu",
    )


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary position embedding of `x`, which is `[B, L, heads, features]`."""
    first, second = jnp.split(x, 2, axis=-1)
    angles = positions[..., None, None] * 10_000 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


class Block(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.heads = size.heads
        self.attention_norm = nnx.RMSNorm(size.width, rngs=rngs)
        self.attention_in = nnx.Linear(size.width, 3 * size.width, use_bias=False, rngs=rngs)
        self.attention_out = nnx.Linear(size.width, size.width, use_bias=False, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(size.width, rngs=rngs)
        self.mlp_in = nnx.Linear(size.width, 4 * size.width, use_bias=False, rngs=rngs)
        self.mlp_out = nnx.Linear(4 * size.width, size.width, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
        heads = self.attention_in(self.attention_norm(x)).reshape(*x.shape[:2], self.heads, -1)
        query, key, value = jnp.split(heads, 3, axis=-1)
        seen = attend(rotate(query, positions), rotate(key, positions), value)
        x += self.attention_out(seen.reshape(x.shape))
        return x + self.mlp_out(nnx.gelu(self.mlp_in(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs, *, causal: bool) -> None:
        self.size, self.causal = size, causal
        self.blocks = nnx.List([Block(size, rngs) for _ in range(size.layers)])
        self.norm = nnx.RMSNorm(size.width, rngs=rngs)

    def __call__(self, x: jax.Array, layout: Batch) -> jax.Array:
        if self.size.splash_mesh:
            attend = splash_attention(layout, self.size.splash_mesh, self.size.heads)
        else:
            mask = jpd.attention_mask(layout, causal=self.causal)
            attend = functools.partial(jax.nn.dot_product_attention, mask=mask)
        for block in self.blocks:
            x = block(x, layout["positions"], attend)
        return self.norm(x)


def patches_of(images: jax.Array, convolution: nnx.Conv) -> jax.Array:
    """`[..., patches, width]`, from `[..., height, width, 3]`."""
    patches = convolution(images / 127.5 - 1 if images.dtype == jnp.uint8 else images)
    return patches.reshape(*images.shape[:-3], -1, patches.shape[-1])


class ImageEncoder(nnx.Module):
    """For each placeholder of an image, a learnt query gathers a feature from its patches."""

    def __init__(self, task: Task, size: Size, rngs: nnx.Rngs) -> None:
        self.patches = nnx.Conv(3, size.width, (_PATCH, _PATCH), strides=_PATCH, rngs=rngs)
        self.queries = nnx.Linear(size.width, task.image_tokens, use_bias=False, rngs=rngs)
        self.projection = nnx.Linear(size.width, size.width, rngs=rngs)

    def __call__(self, batch: Batch) -> jax.Array:
        """The features, `[B, slots, placeholders, width]`."""
        patches = nnx.gelu(patches_of(batch["images"], self.patches))
        features = jnp.einsum("bipq,bipd->biqd", nnx.softmax(self.queries(patches), axis=2), patches)
        return self.projection(features)


class PatchEncoder(nnx.Module):
    """Averages squares of patches, as Gemma 4 does. Only `patch_positions` tells it an image's shape."""

    def __init__(self, task: Task, size: Size, rngs: nnx.Rngs) -> None:
        self.patches = nnx.Linear(3 * _PATCH**2, size.width, rngs=rngs)
        self.places = nnx.Linear(2, size.width, use_bias=False, rngs=rngs)
        self.projection = nnx.Linear(size.width, size.width, rngs=rngs)

    def __call__(self, batch: Batch) -> jax.Array:
        """The features, `[B, slots, the most placeholders, width]`."""
        pixels, positions = batch["patches"], batch["patch_positions"]
        pixels = pixels / 127.5 - 1 if pixels.dtype == jnp.uint8 else pixels
        patches = nnx.gelu(self.patches(pixels) + jnp.sin(self.places(positions.astype(jnp.float32))))
        x, y = jnp.unstack(positions // POOLED, axis=-1)
        tokens = jnp.where(x >= 0, y * (x.max(axis=-1, keepdims=True) + 1) + x, -1)
        shares = jax.nn.one_hot(tokens, pixels.shape[-2] // POOLED**2) / POOLED**2
        return self.projection(jnp.einsum("bipq,bipd->biqd", shares, patches))


class LanguageModel(nnx.Module):
    """A causal or a masked language model, with BERT's next-sentence head if the task has labels for it."""

    def __init__(self, task: Task, size: Size, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(task.vocab_size, size.width, rngs=rngs)
        self.transformer = Transformer(size, rngs, causal=task.objective != "masked")
        self.token_types = nnx.Embed(2, size.width, rngs=rngs) if task.objective == "masked" else None
        self.next_sentence = nnx.Linear(size.width, 2, rngs=rngs) if task.next_sentence else None
        encoder = PatchEncoder if task.has_patches else ImageEncoder
        self.images = encoder(task, size, rngs) if task.image_tokens else None

    def __call__(self, batch: Batch) -> dict[str, jax.Array]:
        """The logits of each head: `token` is `[B, L, vocabulary]`, and `next_sentence` is `[B, K, 2]`."""
        x = self.tokens(batch["input_ids"])
        if self.images is not None and "image_indices" in batch:
            features = self.images(batch).reshape(len(x), -1, x.shape[-1])
            indices = batch["image_indices"][..., None]
            x = jnp.where(indices >= 0, jnp.take_along_axis(features, jnp.maximum(indices, 0), axis=1), x)
        if self.token_types is not None and "token_type_ids" in batch:
            x += self.token_types(batch["token_type_ids"])
        x = self.transformer(x, batch)
        logits = {"token": self.tokens.attend(x)}
        if self.next_sentence is not None and "next_sentence_labels" in batch:
            # Each segment of a packed row has a [CLS] token of its own, at position 0.
            starts = jnp.where(batch["positions"] == 0, batch["segment_ids"], 0)
            is_start = jax.nn.one_hot(starts - 1, batch["next_sentence_labels"].shape[-1])
            logits["next_sentence"] = self.next_sentence(jnp.einsum("blk,bld->bkd", is_start, x))
        return logits


class Frozen(nnx.Variable):
    """A weight that is saved, but not trained."""


class PreferenceModel(nnx.Module):
    """DPO's policy, with the weights that it started from as its reference."""

    def __init__(self, task: Task, size: Size, rngs: nnx.Rngs) -> None:
        self.policy = LanguageModel(task, size, rngs)
        self.reference = nnx.List([Frozen(weight) for weight in jax.tree.leaves(self.policy)])

    def __call__(self, batch: Batch) -> dict[str, jax.Array]:
        """The logits `preference`, `[B, pairs]`: how much more than its reference it prefers the chosen."""
        weights = [jax.lax.stop_gradient(weight[...]) for weight in self.reference]
        reference = jax.tree.unflatten(jax.tree.structure(self.policy), weights)
        gains = _log_chances(self.policy, batch) - _log_chances(reference, batch)
        in_segment = jax.nn.one_hot(batch["segment_ids"] - 1, 2 * batch["pair_mask"].shape[-1])
        rewards = _BETA * jnp.einsum("bl,blk->bk", gains * batch["loss_weights"], in_segment)
        return {"preference": rewards[:, 0::2] - rewards[:, 1::2]}


def _log_chances(model: LanguageModel, batch: Batch) -> jax.Array:
    return -optax.softmax_cross_entropy_with_integer_labels(model(batch)["token"], batch["targets"])


class Tower(nnx.Module):
    """One unit vector a row, from the `real` ones of its `[B, sequences, L, width]` embeddings."""

    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.transformer = Transformer(size, rngs, causal=False)
        self.projection = nnx.Linear(size.width, size.width, rngs=rngs)

    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:
        length, width = x.shape[-2:]
        layout = {"segment_ids": real.reshape(-1, length), "positions": jnp.arange(length)}
        x = self.transformer(x.reshape(-1, length, width), layout).reshape(x.shape)
        x = self.projection(x.sum((1, 2), where=real[..., None]) / jnp.maximum(real.sum((1, 2)), 1)[:, None])
        return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


class ImageTextModel(nnx.Module):
    def __init__(self, task: Task, size: Size, rngs: nnx.Rngs) -> None:
        self.patches = nnx.Conv(3, size.width, (_PATCH, _PATCH), strides=_PATCH, rngs=rngs)
        self.tokens = nnx.Embed(task.vocab_size, size.width, rngs=rngs)
        self.image_tower, self.text_tower = Tower(size, rngs), Tower(size, rngs)
        self.log_scale = nnx.Param(jnp.log(jnp.float32(10)))

    def __call__(self, batch: Batch) -> dict[str, jax.Array]:
        """The logits `contrastive`, `[B, B]`: how well image i matches the text of row j."""
        patches, rows = patches_of(batch["images"], self.patches)[:, None], len(batch["images"])
        image = self.image_tower(patches, jnp.ones(patches.shape[:-1], bool))
        ids = batch["input_ids"].reshape(rows, -1, batch["input_ids"].shape[-1])  # one caption or several
        text = self.text_tower(self.tokens(ids), batch["segment_ids"].reshape(ids.shape) > 0)
        return {"contrastive": jnp.exp(self.log_scale[...]) * image @ text.T}


Model = LanguageModel | PreferenceModel | ImageTextModel


def make_model(task: Task, size: Size, rngs: nnx.Rngs) -> Model:
    special = {"contrastive": ImageTextModel, "preference": PreferenceModel}
    return special.get(task.objective, LanguageModel)(task, size, rngs)
