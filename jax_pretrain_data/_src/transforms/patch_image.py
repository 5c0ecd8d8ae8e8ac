"""`kind: patch_image`: decodes each image at about its own shape, and cuts it into patches.

A band of 16 lines of pixels takes the same bytes as its patches. So an image is resized straight into its
slot of `patches`, and then each band is reordered where it lies.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
import pydantic

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.errors import BadContent, ConfigError
from jax_pretrain_data._src.core.spec import IMAGE_OWNERS, Axis, Batch, Field, Spec
from jax_pretrain_data._src.image import resample
from jax_pretrain_data._src.image.patches import (
    PATCHES_A_TOKEN,
    POOLED,
    SIDE,
    VALUES,
    gemma4_grid,
    naflex_grid,
    size_code,
)
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.base import Bound, TransformContext
from jax_pretrain_data._src.transforms.image.batches import BatchDecoder, Cuts, DecodingTransform

# Each rule's grid, and its processor's filter and `max_patches`.
_RULES: dict[str, tuple[Callable[[int, int, int], tuple[int, int]], int, int]] = {
    "gemma4": (gemma4_grid, resample.BICUBIC, 280 * PATCHES_A_TOKEN),
    "naflex": (naflex_grid, resample.BILINEAR, 256),
}
_WORDS = 3 * SIDE // 8  # of 64 bits, in one line of a patch


@dataclasses.dataclass(frozen=True, kw_only=True)
class PatchImage(DecodingTransform):
    """Cuts the column `image` into uint8 `patches`, with their `patch_positions`.

    Attributes:
        rule: How an image's size is chosen: `gemma4`, or SigLIP 2's `naflex`. Required, except for
            conversations, which take it and `max_patches` from `image_tokens`.
        max_patches: The most per image; by default 2,520 for `gemma4` and 256 for `naflex`.
    """

    rule: Literal["gemma4", "naflex"] | None = None
    max_patches: Annotated[int, pydantic.Field(gt=0, le=2**20)] | None = None

    def _validate(self) -> None:
        super()._validate()
        if self.rule == "gemma4" and (self.max_patches or 0) % PATCHES_A_TOKEN:
            raise ConfigError(
                f"max_patches: got {self.max_patches}, but Gemma 4 makes each token of {PATCHES_A_TOKEN} "
                f"patches. Give {PATCHES_A_TOKEN} times the budget in tokens, such as 2520 for 280."
            )

    def _rule_and_budget(self, spec: Spec) -> tuple[str, int]:
        if IMAGE_OWNERS not in spec:
            if not self.rule:
                raise ConfigError("rule: without `packing`, this key is required. Give gemma4 or naflex.")
            return self.rule, self.max_patches or _RULES[self.rule][2]
        if not spec.max_patches:
            raise ConfigError(
                "kind: these images all have the same number of placeholders, whatever their size. Set "
                "`image_tokens.native: gemma4`, or use decode_image."
            )
        for key, planned in (
            ("rule", "gemma4"),
            ("max_patches", spec.max_patches),
            ("exif_orientation", True),
        ):
            if getattr(self, key) not in (None, planned):
                raise ConfigError(f"{key}: image_tokens has counted the placeholders otherwise. Remove it.")
        return "gemma4", spec.max_patches

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        decoder = BatchDecoder(self, spec, context)
        rule, budget = self._rule_and_budget(spec)
        grid_of, interpolation, _ = _RULES[rule]
        axes: tuple[Axis, ...] = ("image", budget) if decoder.is_packed else (budget,)
        fields = {
            "patches": Field(np.uint8, (*axes, VALUES), cleared=True),
            "patch_positions": Field(np.int32, (*axes, 2), -1, cleared=True),
        }
        after = spec.without("image", IMAGE_OWNERS).with_fields(fields)

        def allocate(batch: Batch) -> tuple[Batch, np.ndarray, np.ndarray]:
            """The two fields, and a view of each by slot."""
            rows = len(batch["image"])
            out = {name: buffers.empty((rows, *after.shape(name)), fields[name].dtype) for name in fields}
            return (
                out,
                out["patches"].reshape(-1, budget * VALUES),
                out["patch_positions"].reshape(-1, budget, 2),
            )

        def decode(batch: Batch) -> Batch:
            out, pixels, positions = allocate(batch)
            seen = np.zeros((len(pixels), 2), np.int64)

            def plan(slots: np.ndarray, sizes: np.ndarray) -> Cuts:
                seen[slots], outs = sizes, []
                for slot, (height, width) in zip(slots.tolist(), sizes.tolist(), strict=True):
                    rows, columns = grid_of(height, width, budget)
                    outs.append(pixels[slot, : rows * columns * VALUES].reshape(-1, columns * SIDE, 3))
                whole = np.concatenate([np.zeros(sizes.shape), sizes], axis=1)
                return Cuts(whole, np.full(len(slots), interpolation), outs)

            def finish(slot: int, image: np.ndarray) -> None:
                if decoder.is_packed:
                    row, place = divmod(slot, decoder.slot_count)
                    _check_size(*seen[slot].tolist(), measured=batch[IMAGE_OWNERS][row][place].size_code)
                _cut_patches(pixels[slot], len(image) // SIDE, image.shape[1] // SIDE, positions[slot])

            unused = ~decoder.decode(batch, plan, finish).reshape(-1)
            pixels[unused], positions[unused] = 0, -1
            return out

        def grey(batch: Batch) -> Batch:
            out, pixels, positions = allocate(batch)
            pixels[:], rows = 128, POOLED if rule == "gemma4" else 1  # A strip fills any budget.
            for slot in range(len(pixels)):
                _cut_patches(pixels[slot], rows, budget // rows, positions[slot])
            return out

        return Bound(after, decode, warmup=grey)


def _check_size(height: int, width: int, *, measured: int) -> None:
    if size_code(height, width) != measured:
        raise BadContent(
            f"its image has {width:,} x {height:,} pixels, but had another size when its placeholders were "
            "counted. Put the original back, or run once with `cache: rebuild`."
        )


@kernel
def _cut_patches(pixels: np.ndarray, rows: int, columns: int, positions: np.ndarray) -> None:
    """Turns the image at the start of a slot's `pixels` into its grid of patches, and pads the slot."""
    words, band = pixels.view(np.uint64), np.empty((SIDE, columns, _WORDS), np.uint64)
    flat = band.reshape(-1)
    for y in range(rows):
        own = words[y * band.size : (y + 1) * band.size]
        for i in range(len(own)):
            flat[i] = own[i]
        patches = own.reshape(columns, SIDE, _WORDS)
        for x in range(columns):
            positions[y * columns + x, 0], positions[y * columns + x, 1] = x, y
            for line in range(SIDE):
                for i in range(_WORDS):
                    patches[x, line, i] = band[line, x, i]
    words[rows * band.size :] = 0
    positions[rows * columns :] = -1
