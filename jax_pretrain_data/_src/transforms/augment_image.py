"""`kind: augment_image`."""

import dataclasses
import functools
from typing import Annotated, Literal

import numpy as np
import pydantic

from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.core.spec import Batch, Spec
from jax_pretrain_data._src.transforms.base import Bound, TransformContext
from jax_pretrain_data._src.transforms.image import operations, resample, slots
from jax_pretrain_data._src.transforms.image.policies import ColorJitter, RandAugment, TrivialAugmentWide
from jax_pretrain_data._src.transforms.image.warp import Matrix, rotation, warp
from jax_pretrain_data._src.transforms.one_row import RandomMapTransform
from jax_pretrain_data._src.transforms.requirements import require_images

Level = Annotated[int, pydantic.Field(ge=0, le=255)]
Strength = Annotated[float, pydantic.Field(ge=0, le=100)]

_TRIVIAL = "trivial_augment_wide"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugmentImage(RandomMapTransform):
    """Changes uint8 `images` at random: by a policy, then by colour jitter.

    Attributes:
        policy: One of timm's RandAugment strings, such as `rand-m9-mstd0.5-inc1`, or `trivial_augment_wide`.
        color_jitter: How far brightness, contrast and saturation may change: one number, or one for each.
            A fourth is how far the hue may turn, up to 0.5.
        interpolation: For rotating, shearing and shifting. `random` picks bilinear or bicubic for each image.
        fill: The colour of what those uncover. The default is ImageNet's mean.
    """

    policy: str | None = None
    color_jitter: Strength | tuple[Strength, ...] | None = None
    interpolation: Literal["bicubic", "bilinear", "nearest", "random"] = "bicubic"
    fill: tuple[Level, Level, Level] = (124, 116, 104)

    def _validate(self) -> None:
        jitter = self.color_jitter
        if isinstance(jitter, tuple) and (len(jitter) not in (3, 4) or sum(jitter[3:]) > 0.5):
            raise ConfigError(
                f"color_jitter: got {list(jitter)}, but it must be a number, or [brightness, contrast, "
                "saturation], or those and a hue of at most 0.5."
            )
        if self._policy is None and jitter is None:
            raise ConfigError("policy: without it or color_jitter, augment_image does nothing. Set one.")

    @functools.cached_property
    def _policy(self) -> RandAugment | TrivialAugmentWide | None:
        if self.policy is None:
            return None
        if self.policy == _TRIVIAL:
            return TrivialAugmentWide()
        if self.policy.partition("-")[0] != "rand":
            raise ConfigError(
                f"policy: got {quoted(self.policy)}, but it must be {_TRIVIAL}, or a RandAugment string "
                "such as rand-m9-mstd0.5-inc1."
            )
        return RandAugment.parse(self.policy)

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        require_images(spec)
        return Bound(spec, functools.partial(self._augment, context, slots.has_slots(spec)))

    def _augment(self, context: TransformContext, has_slots: bool, batch: Batch) -> Batch:
        images = np.require(batch["images"], requirements=["C", "W"])
        strengths = self.color_jitter or 0.0
        jitter = ColorJitter(strengths if isinstance(strengths, tuple) else (strengths,) * 3)
        policy = self._policy
        used = slots.in_use(batch) if has_slots else batch["row_mask"][:, None]
        draws = 1 + jitter.draws + (policy.draws if policy else 0)
        numbers = context.uniform(batch, used.shape[1] * draws).reshape(-1, draws)
        each = images.reshape(-1, *images.shape[-3:])
        for slot in np.flatnonzero(used).tolist():
            coin, *own = numbers[slot].tolist()
            interpolation = resample.chosen_filter(self.interpolation, coin)
            for name, amount in (policy.steps(own[jitter.draws :]) if policy else []) + jitter.steps(own):
                operate(each[slot], name, float(amount), interpolation, self.fill)
        return {"images": images}


def operate(
    image: np.ndarray, name: str, amount: float, interpolation: int, fill: tuple[int, int, int]
) -> None:
    """Applies one step of a policy in place."""
    if matrix := _matrix(name, amount, *image.shape[:2]):
        warp(image, matrix, interpolation, fill)
    elif name == "blur":
        resample.blur(image, amount)
    elif name == "desaturate":
        operations.saturation(image, 1 - amount)
    else:
        getattr(operations, name)(image, amount)


def _matrix(name: str, amount: float, height: int, width: int) -> Matrix | None:
    if name == "rotate":
        return rotation(amount, height, width)
    return {
        "shear_x": (1, amount, 0, 0, 1, 0),
        "shear_y": (1, 0, 0, amount, 1, 0),
        "shift_x": (1, 0, amount, 0, 1, 0),
        "shift_y": (1, 0, 0, 0, 1, amount),
        "slide_x": (1, 0, amount * width, 0, 1, 0),
        "slide_y": (1, 0, 0, 0, 1, amount * height),
    }.get(name)
