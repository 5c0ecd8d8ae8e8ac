"""`kind: decode_image`: fetches, decodes, crops and resizes a batch's images.

The crop is chosen from the header alone, so that the decoder can skip the rows and the detail that it does
not need. Flips and the EXIF orientation are folded into the crop's box, and cost nothing.
"""

import dataclasses
from typing import Annotated, Literal

import numpy as np
import pydantic

from jax_pretrain_data._src.core.compiling import brief_kernel
from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import Fraction
from jax_pretrain_data._src.core.spec import IMAGE_OWNERS, Axis, Batch, Spec, standard
from jax_pretrain_data._src.image import boxes, resample
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.base import Bound, TransformContext
from jax_pretrain_data._src.transforms.image.batches import BatchDecoder, Cuts, DecodingTransform

Side = Annotated[int, pydantic.Field(gt=0, le=2**14)]
Share = Annotated[float, pydantic.Field(ge=1e-6, le=1)]
Ratio = Annotated[float, pydantic.Field(ge=1e-3, le=1e3)]
Crop = Literal["random", "center", "stretch", "pad"]

_DRAWS = 3 + boxes.RANDOM_BOX_DRAWS  # for each image


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CropKeys:
    """The keys of `DecodeImage` alone. They are in a base so that they are listed first."""

    size: Side | tuple[Side, Side]
    crop: Crop | None = None
    crop_fraction: Share = 0.875
    scale: tuple[Share, Share] = (0.08, 1.0)
    ratio: tuple[Ratio, Ratio] = (3 / 4, 4 / 3)
    horizontal_flip: Fraction | None = None
    vertical_flip: Fraction = 0.0
    interpolation: Literal["bicubic", "bilinear", "nearest", "random"] = "bicubic"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeImage(DecodingTransform, _CropKeys):
    """Decodes, crops and resizes the column `image` into uint8 `images`.

    Attributes:
        size: The side of the result, or `[height, width]`.
        crop: `random` (the default), `center`, or to keep everything, `pad` or `stretch` (the default for
            conversations).
        crop_fraction: How much of the shorter side `center` keeps.
        scale: The range of a `random` crop's share of the area.
        ratio: The range of its width over its height.
        horizontal_flip: The chance of mirroring left and right; by default 0.5 for `random`, else 0.
        vertical_flip: The chance of mirroring top and bottom.
        interpolation: `bicubic`, `bilinear`, `random` (one of those), or `nearest`, which is not antialiased.
    """

    def _validate(self) -> None:
        super()._validate()
        for key, (low, high) in (("scale", self.scale), ("ratio", self.ratio)):
            if low > high:
                raise ConfigError(f"{key}: {[low, high]} is an empty range. Give the lower bound first.")

    @property
    def _shape(self) -> tuple[int, int]:
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        decoder = BatchDecoder(self, spec, context)
        if spec.max_patches:
            raise ConfigError(
                "kind: it gives every image one size, but under image_tokens.native each has the "
                "placeholders of its own. Use patch_image."
            )
        crop = self.crop or ("stretch" if decoder.is_packed else "random")
        axes: tuple[Axis, ...] = ("image", *self._shape, 3) if decoder.is_packed else (*self._shape, 3)
        after = spec.without("image", IMAGE_OWNERS).with_fields(standard(images=axes))
        shape = after.shape("images")

        def decode(batch: Batch) -> Batch:
            draws = context.uniform(batch, decoder.slot_count * _DRAWS).reshape(-1, _DRAWS)
            images = buffers.empty((len(draws), *self._shape, 3), np.uint8)
            used = decoder.decode(batch, lambda slots, sizes: self._cuts(crop, slots, sizes, draws, images))
            images[~used.reshape(-1)] = 0
            return {"images": images.reshape(len(used), *shape)}

        def grey(batch: Batch) -> Batch:
            return {"images": np.full((len(batch["image"]), *shape), 128, np.uint8)}

        return Bound(after, decode, warmup=grey)

    def _cuts(
        self, crop: Crop, slots: np.ndarray, sizes: np.ndarray, draws: np.ndarray, images: np.ndarray
    ) -> Cuts:
        draws, outs = draws[slots], [images[slot] for slot in slots.tolist()]
        if crop == "pad":
            for i, (height, width) in enumerate(sizes.tolist()):
                outs[i][:] = 0
                outs[i] = outs[i][boxes.fitted(height, width, self._shape)]
        usual_flip = 0.5 if crop == "random" else 0.0
        flips = usual_flip if self.horizontal_flip is None else self.horizontal_flip, self.vertical_flip
        ranges = np.array([flips, self.scale, self.ratio], np.float64)
        kept = _boxes(
            sizes, draws, crop == "random", crop == "center", ranges, self._shape, self.crop_fraction
        )
        return Cuts(kept, resample.chosen_filters(self.interpolation, draws[:, 2]), outs)


@brief_kernel
def _boxes(
    sizes: np.ndarray,
    draws: np.ndarray,
    is_random: bool,
    is_central: bool,
    ranges: np.ndarray,
    shape: tuple[int, int],
    fraction: float,
) -> np.ndarray:
    """The part to keep of each upright image. `ranges` has the chances of the flips, `scale` and `ratio`."""
    kept, (flips, scale, ratio) = np.empty((len(sizes), 4)), ranges
    for i in range(len(sizes)):
        height, width = sizes[i]
        if is_random:
            box = boxes.random_box(height, width, (scale[0], scale[1]), (ratio[0], ratio[1]), draws[i, 3:])
        elif is_central:
            box = boxes.center_box(height, width, shape, fraction)
        else:
            box = boxes.Box(0.0, 0.0, float(height), float(width))
        kept[i, 1], kept[i, 3] = (box.right, box.left) if draws[i, 0] < flips[0] else (box.left, box.right)
        kept[i, 0], kept[i, 2] = (box.bottom, box.top) if draws[i, 1] < flips[1] else (box.top, box.bottom)
    return kept
