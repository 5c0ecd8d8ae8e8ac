"""`kind: normalize_image`."""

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
from jax_pretrain_data._src.transforms.base import BatchTransform, Bound, TransformContext
from jax_pretrain_data._src.transforms.convention import Convention
from jax_pretrain_data._src.transforms.image import slots
from jax_pretrain_data._src.transforms.image.erasing import Erasing, image_keys
from jax_pretrain_data._src.transforms.mask_tokens import MaskTokens
from jax_pretrain_data._src.transforms.next_token import NextToken
from jax_pretrain_data._src.transforms.one_row import RandomMapTransform
from jax_pretrain_data._src.transforms.requirements import require_images
from jax_pretrain_data._src.transforms.sequence_layout import SequenceLayout
from jax_pretrain_data._src.transforms.tokenize_text import TokenizeText

Deviation = Annotated[float, pydantic.Field(ge=1e-6, le=1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormalizeImage(RandomMapTransform):
    """Turns uint8 `images` into `(images / 255 - mean) / std`, then erases random boxes.

    With a sharding it runs on the devices, so only uint8 is sent to them. Otherwise it runs on the host.

    Attributes:
        mean: One number, or one for each channel, on a scale of 0 to 1. The default is ImageNet's.
        std: Likewise.
        dtype: The type of the result.
        erase_probability: The chance that an image has boxes erased.
        erase_mode: A box gets zeros (`const`), one normal value a channel (`rand`), or noise (`pixel`).
        erase_count: The most boxes in an image.
        erase_area: The range of the share of the image that its boxes cover together.
        erase_split: Whether half of the rows are spared. A row's key decides, not its place in the batch.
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
        require_images(spec)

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

    def _in_numpy(
        self, images: np.ndarray, row_keys: np.ndarray, real: np.ndarray, salt: np.uint64
    ) -> np.ndarray:
        result = buffers.empty(images.shape, jnp.dtype(self.dtype))
        images, out = (one.reshape(-1, *images.shape[-3:]) for one in (images, result))
        real = real.reshape(-1)
        # Whole lines of constants, since NumPy is slow along an axis of three.
        shift, scale = (np.tile(one, (images.shape[2], 1)) for one in self._shift_and_scale)
        for slot, image in enumerate(images):
            out[slot] = (image - shift) * scale if real[slot] else 0
        if erasing := _erasing(self, *images.shape[1:3]):
            keys = image_keys(np.ascontiguousarray(row_keys).view(np.uint32).reshape(-1, 2), salt)
            for number in range(erasing.count):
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
        if erasing := _erasing(self, *images.shape[-3:-1]):
            keys = image_keys(row_keys, salt)[per_image]
            y = jnp.arange(erasing.height, dtype=np.uint32)[:, None, None]
            x = jnp.arange(erasing.width, dtype=np.uint32)[:, None]
            for number in range(erasing.count):
                top, left, bottom, right = erasing.box(jnp, keys, number)
                inside = (top <= y) & (y < bottom) & (left <= x) & (x < right)
                out = jnp.where(inside, erasing.fill(jnp, keys, number, y, x), out)
        return jnp.where(real[per_image], out, 0).astype(self.dtype)

    @property
    def _shift_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """A subtraction and then a product cannot be fused, so they round alike on every backend."""
        mean, std = (255 * np.broadcast_to(one, 3) for one in (self.mean, self.std))
        return mean.astype(np.float32), (1 / std).astype(np.float32)


@functools.lru_cache(maxsize=16)
def _erasing(options: NormalizeImage, height: int, width: int) -> Erasing | None:
    if not options.erase_probability:
        return None
    return Erasing(
        height,
        width,
        options.erase_probability,
        options.erase_mode,
        options.erase_count,
        options.erase_area,
        options.erase_split,
    )
