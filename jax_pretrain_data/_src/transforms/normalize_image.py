"""`kind: normalize_image`: uint8 images to floats, and random erasing, on the devices or on the host.

Erasing makes every choice in 32-bit integers, which all devices have, so hosts and devices erase the same
pixels. Its keys are uint32 arrays with at least one axis, since NumPy warns when a scalar wraps around.
"""

import dataclasses
import functools
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
import pydantic

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import Fraction
from jax_pretrain_data._src.core.spec import ROW_KEYS, Spec
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.base import BatchTransform, Bound, RandomMapTransform, TransformContext
from jax_pretrain_data._src.transforms.convention import Convention
from jax_pretrain_data._src.transforms.image import slots
from jax_pretrain_data._src.transforms.mask_tokens import MaskTokens
from jax_pretrain_data._src.transforms.next_token import NextToken
from jax_pretrain_data._src.transforms.sequence_layout import SequenceLayout
from jax_pretrain_data._src.transforms.tokenize_text import TokenizeText

Deviation = Annotated[float, pydantic.Field(ge=1e-6, le=1)]

Array = Any  # of `xp`

_GRID = 64  # areas, and ratios, from which a box's size is drawn
_WHETHER, _SPARED, _COUNT, _SIZE, _TOP, _LEFT, _COLOUR, _NOISE = range(8)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormalizeImage(RandomMapTransform):
    """Turns uint8 `images` or `patches` into `(x / 255 - mean) / std`, and erases random boxes of `images`.

    With a sharding it runs on the devices, so only uint8 is sent to them.

    Attributes:
        mean: One number, or one per channel, from 0 to 1.
        std: The deviation, in the same form.
        dtype: `float32`, `bfloat16` or `float16`.
        erase_probability: The chance that an image has boxes erased.
        erase_mode: Boxes get zeros (`const`), one normal value per channel (`rand`), or noise (`pixel`).
        erase_count: The most boxes in an image, up to 16.
        erase_area: The range of the share that the boxes cover together.
        erase_split: Spares a random half of the rows.
    """

    mean: Fraction | tuple[Fraction, Fraction, Fraction] = (0.485, 0.456, 0.406)
    std: Deviation | tuple[Deviation, Deviation, Deviation] = (0.229, 0.224, 0.225)
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    erase_probability: Fraction = 0.0
    erase_mode: Literal["const", "rand", "pixel"] = "const"
    erase_count: Annotated[int, pydantic.Field(gt=0, le=16)] = 1
    erase_area: tuple[Fraction, Fraction] = (0.02, 1 / 3)
    erase_split: bool = False

    def _validate(self) -> None:
        if self.erase_area[0] > self.erase_area[1]:
            raise ConfigError(f"erase_area: {list(self.erase_area)} is empty. Give the lower bound first.")

    def _waits_for(self, later: BatchTransform) -> bool:
        # It runs on the devices, so it must come after these, which run on the host and leave images alone.
        return isinstance(later, Convention | MaskTokens | NextToken | SequenceLayout | TokenizeText)

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        if "images" not in spec and "patch_positions" in spec:
            return self._bind_to_patches(spec)
        slots.require_images(spec)

        def normalize(batch: dict[str, Any]) -> dict[str, Any]:
            # Without a sharding, JAX is left alone: a torch run has the accelerators.
            run = self._in_numpy if isinstance(batch["images"], np.ndarray) else self._in_jax
            keys, real = batch[ROW_KEYS], batch["row_mask"]
            if slots.has_slots(spec):  # Each image gets a key of its own.
                real = slots.in_use(batch)
                keys = keys[..., None, :] + np.arange(real.shape[-1], dtype=np.uint32)[:, None]
            return {"images": run(batch["images"], keys, real, context.salt)}

        floats = spec.fields["images"]._replace(dtype=jnp.dtype(self.dtype))
        return Bound(spec.with_fields({"images": floats}), normalize, on_devices=True)

    def _bind_to_patches(self, spec: Spec) -> Bound:
        if self.erase_probability:
            raise ConfigError("erase_probability: only decode_image's images are erased. Remove it.")
        if np.dtype((field := spec.fields["patches"]).dtype) != np.uint8:
            raise ConfigError("kind: it needs patches as uint8, as patch_image gives them. List it once.")
        shift, scale = (np.tile(rgb, spec.shape("patches")[-1] // 3) for rgb in self._shift_and_scale)

        def normalize(batch: dict[str, Any]) -> dict[str, Any]:
            patches, real = batch["patches"], batch["patch_positions"][..., :1] >= 0
            if not isinstance(patches, np.ndarray):
                return {"patches": jnp.where(real, (patches - shift) * scale, 0).astype(self.dtype)}
            out = buffers.empty(patches.shape, jnp.dtype(self.dtype))
            for slot in np.ndindex(patches.shape[:-2]):
                out[slot] = (
                    np.where(real[slot], (patches[slot] - shift) * scale, 0) if real[slot].any() else 0
                )
            return {"patches": out}

        floats = field._replace(dtype=jnp.dtype(self.dtype))
        return Bound(spec.with_fields({"patches": floats}), normalize, on_devices=True)

    def _in_numpy(
        self, images: np.ndarray, row_keys: np.ndarray, real: np.ndarray, salt: np.uint64
    ) -> np.ndarray:
        result = buffers.empty(images.shape, jnp.dtype(self.dtype))
        images, out = (array.reshape(-1, *images.shape[-3:]) for array in (images, result))
        real = real.reshape(-1)
        # Whole lines of constants, since NumPy is slow along an axis of three.
        shift, scale = (np.tile(rgb, (images.shape[2], 1)) for rgb in self._shift_and_scale)
        for slot, image in enumerate(images):
            out[slot] = (image - shift) * scale if real[slot] else 0
        if self.erase_probability:
            erasing = _erasing(self, *images.shape[1:3])
            keys = _image_keys(np.ascontiguousarray(row_keys).view(np.uint32).reshape(-1, 2), salt)
            for number in range(self.erase_count):
                for slot, (top, left, bottom, right) in enumerate(np.stack(erasing.box(np, keys, number), 1)):
                    if real[slot] and top < bottom:
                        y = np.arange(top, bottom, dtype=np.uint32)
                        x = np.arange(left, right, dtype=np.uint32)
                        fill = erasing.fill(np, keys[slot : slot + 1], number, y[:, None, None], x[:, None])
                        out[slot, top:bottom, left:right] = fill
        return result

    def _in_jax(self, images: Any, row_keys: Any, real: Any, salt: np.uint64) -> Any:
        shift, scale = self._shift_and_scale
        out, per_image = (images.astype(np.float32) - shift) * scale, (..., None, None, None)
        if self.erase_probability:
            erasing = _erasing(self, *images.shape[-3:-1])
            keys = _image_keys(row_keys, salt)[per_image]
            y = jnp.arange(erasing.height, dtype=np.uint32)[:, None, None]
            x = jnp.arange(erasing.width, dtype=np.uint32)[:, None]
            for number in range(self.erase_count):
                top, left, bottom, right = erasing.box(jnp, keys, number)
                inside = (top <= y) & (y < bottom) & (left <= x) & (x < right)
                out = jnp.where(inside, erasing.fill(jnp, keys, number, y, x), out)
        return jnp.where(real[per_image], out, 0).astype(self.dtype)

    @property
    def _shift_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """A subtraction and then a product cannot be fused, so they round alike on every backend."""
        mean, std = (255 * np.broadcast_to(given, 3) for given in (self.mean, self.std))
        return mean.astype(np.float32), (1 / std).astype(np.float32)


def _scramble(x: Array) -> Array:
    """MurmurHash3's finaliser, a bijection in which every input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _bits(keys: Array, purpose: int, number: int = 0) -> Array:
    return _scramble(keys + np.uint32((1 + purpose + 8 * number) * 0x9E3779B9 % 2**32))


def _image_keys(row_keys: Array, salt: np.uint64) -> Array:
    """One key for each row, from the two halves of its own, `[..., 2]`."""
    high, low = (np.uint32(half) for half in divmod(int(salt), 2**32))
    return _scramble(_scramble(row_keys[..., 0] ^ low) ^ row_keys[..., 1] ^ high)


@dataclasses.dataclass(frozen=True)
class _Erasing:
    """timm's random erasing of images of one size. Its methods take `xp`: NumPy or `jax.numpy`."""

    options: NormalizeImage
    height: int
    width: int

    @functools.cached_property
    def _sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each number of boxes: the (rows, columns) that fit, and how many those are.

        Drawing from an even grid of them stands in for timm's retries, with no rounding on the device.
        """
        places = (np.arange(_GRID) + 0.5) / _GRID
        (least, most), count = self.options.erase_area, self.options.erase_count
        shares = least + (most - least) * places[:, None]
        ratios = 0.3 ** (1 - 2 * places)
        sizes, lengths = np.zeros((count, _GRID**2, 2), np.uint32), np.ones(count, np.uint32)
        for i in range(count):
            areas = shares * self.height * self.width / (i + 1)
            sides = np.sqrt(np.stack([areas * ratios, areas / ratios], axis=-1)).round().reshape(-1, 2)
            fitting = sides[(sides < (self.height, self.width)).all(axis=1)]
            sizes[i, : len(fitting)], lengths[i] = fitting, max(len(fitting), 1)
        return sizes, lengths

    def box(self, xp: Any, keys: Array, number: int) -> tuple[Array, Array, Array, Array]:
        """The top, left, bottom and right of each image's `number`-th box. An unused one is empty."""
        sizes, lengths = (xp.asarray(table) for table in self._sizes)
        last = _bits(keys, _COUNT) % self.options.erase_count
        used = _bits(keys, _WHETHER) >> 8 < round(self.options.erase_probability * 2**24)
        used &= number <= last
        if self.options.erase_split:
            used &= _bits(keys, _SPARED) % 2 == 0
        size = sizes[last, _bits(keys, _SIZE, number) % lengths[last]] * used[..., None]
        rows, columns = size[..., 0], size[..., 1]
        top = _bits(keys, _TOP, number) % (self.height + 1 - rows)
        left = _bits(keys, _LEFT, number) % (self.width + 1 - columns)
        return top, left, top + rows, left + columns

    def fill(self, xp: Any, keys: Array, number: int, y: Array, x: Array) -> Array:
        """float32 values for these uint32 rows and columns of a box. All broadcast against the channels."""
        if self.options.erase_mode == "const":
            return np.float32(0)
        channels = xp.arange(3, dtype=np.uint32)
        if self.options.erase_mode == "rand":
            return _normal(xp, _bits(keys, _COLOUR, number), channels)
        return _normal(xp, _bits(keys, _NOISE), (y * self.width + x) * 3 + channels)


_erasing = functools.lru_cache(maxsize=16)(_Erasing)  # keeps each table of sizes between batches


def _normal(xp: Any, keys: Array, counters: Array) -> Array:
    """Close to standard normal: the heads in 24 tosses, smoothed by a uniform fraction of one."""
    bits = _scramble(_scramble(counters) ^ keys)
    total = xp.bitwise_count(bits >> 8).astype(np.float32) * 256 + (bits & 255).astype(np.float32)
    return (total - np.float32(12 * 256 + 127.5)) * np.float32(1 / (256 * (6 + 1 / 12) ** 0.5))
