"""`kind: augment_image`: random changes of colour and geometry.

A policy is a pure function from an image's random draws to a list of *steps*: operations with their amounts.
`image/operations.py` carries the steps out.
"""

import dataclasses
import functools
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from jax_pretrain_data._src.core.cores import in_shares
from jax_pretrain_data._src.core.errors import ConfigError, quoted, suggest
from jax_pretrain_data._src.core.spec import Batch, Spec
from jax_pretrain_data._src.image import resample
from jax_pretrain_data._src.transforms.base import Bound, RandomMapTransform, TransformContext
from jax_pretrain_data._src.transforms.image import slots
from jax_pretrain_data._src.transforms.image.operations import prepared

Level = Annotated[int, pydantic.Field(ge=0, le=255)]
Strength = Annotated[float, pydantic.Field(ge=0, le=100)]

_TRIVIAL = "trivial_augment_wide"


Step = tuple[str, float]  # an operation and its amount

_ENHANCEMENTS = ("saturation", "contrast", "brightness", "sharpness")
_SHEARS = ("shear_x", "shear_y")
_SLIDES = ("slide_x", "slide_y")  # by a share of the side
_SHIFTS = ("shift_x", "shift_y")  # by pixels
_SHARED = ("autocontrast", "equalize", "rotate", "posterize", "solarize", *_ENHANCEMENTS, *_SHEARS)
_THREE = ("solarize", "desaturate", "blur")

# timm's sets of operations, with their weights where it draws them without replacement.
_SETS: dict[str, Sequence[str] | Mapping[str, float]] = {
    "": (*_SHARED, *_SLIDES, "invert", "solarize_add"),
    "3a": _THREE,
    "3aw": dict.fromkeys((*_SHARED, "invert"), 1)
    | dict.fromkeys(_SHEARS, 2)
    | {"rotate": 3}
    | dict.fromkeys(_THREE, 6),
    "weights": dict.fromkeys((*_SHARED, "invert", "solarize_add"), 0.05)
    | dict.fromkeys(("saturation", "sharpness", "autocontrast"), 0.25)
    | dict.fromkeys(_SLIDES, 1)
    | dict.fromkeys(_SHEARS, 2)
    | {"rotate": 3},
}
_PARTS = {  # for each part of a RandAugment string: the field that it sets, and its largest value
    "m": ("magnitude", 1000),
    "mstd": ("noise", float("inf")),
    "mmax": ("ceiling", 1000),
    "n": ("count", 100),
    "p": ("probability", 1),
    "inc": ("increasing", 1),
}
_NORMAL = statistics.NormalDist()


@dataclasses.dataclass(frozen=True)
class RandAugment:
    """timm's variant: `count` operations, each applied with a `probability`, at about one `magnitude`."""

    magnitude: float = 10
    noise: float = 0  # the deviation of the magnitude; above 100, it is uniform from 0 instead
    ceiling: float = 10
    count: int = 2
    probability: float = 0.5
    increasing: bool = False  # whether every operation gets stronger with the magnitude
    operations: str = ""

    @classmethod
    def parse(cls, text: str) -> "RandAugment":
        """The policy that one of timm's strings describes.

        >>> RandAugment.parse("rand-m9-mstd0.5-inc1") == RandAugment(magnitude=9, noise=0.5, increasing=True)
        True
        """
        fields: dict[str, Any] = {}
        for part in text.split("-")[1:]:
            if part.startswith("t") and part[1:] in _SETS.keys() - {""}:
                fields["operations"] = part[1:]
                continue
            found = re.fullmatch(r"([a-z]+?)([0-9]{1,9}(?:\.[0-9]*)?|inf)", part)
            if not found or found[1] not in _PARTS:
                known = suggest("", [*(f"{name}<number>" for name in _PARTS), "t3a", "t3aw", "tweights"])
                raise ConfigError(f"policy: {quoted(part)} is no part of a RandAugment string. {known}")
            (field, most), value = _PARTS[found[1]], float(found[2])
            is_whole = field in ("count", "increasing")
            if value > most or (is_whole and not value.is_integer()) or field in fields:
                kind = "whole number" if is_whole else "number"
                raise ConfigError(
                    f"policy: got {quoted(part)}, but {found[1]} takes one {kind} up to {most}."
                )
            fields[field] = int(value) if is_whole else value
        policy = cls(**fields)
        if isinstance(weights := _SETS[policy.operations], Mapping) and policy.count > len(weights):
            raise ConfigError(f"policy: n{policy.count} is more than the set's {len(weights)} operations.")
        return policy

    @property
    def draws(self) -> int:
        return 4 * self.count

    def steps(self, draws: Sequence[float]) -> list[Step]:
        steps: list[Step] = []
        taken: list[str] = []
        for i in range(0, self.draws, 4):
            which, whether, noise, sign = draws[i : i + 4]
            taken.append(self._choose(which, taken))
            if whether < self.probability:
                amount = self._amount(taken[-1], self._level(noise), -1 if sign < 0.5 else 1)
                steps.append((taken[-1], amount))
        return steps

    def _choose(self, draw: float, taken: list[str]) -> str:
        choices = _SETS[self.operations]
        if not isinstance(choices, Mapping):
            return choices[int(draw * len(choices))]
        left = [name for name in choices if name not in taken]
        rest = draw * sum(choices[name] for name in left)
        for name in left:
            if (rest := rest - choices[name]) < 0:
                break
        return name

    def _level(self, draw: float) -> float:
        """The magnitude in tens."""
        if self.noise > 100:
            magnitude = self.magnitude * draw
        else:
            magnitude = self.magnitude + self.noise * _NORMAL.inv_cdf(max(draw, 1e-16))
        return max(0, min(magnitude, self.ceiling or 10)) / 10

    def _amount(self, name: str, level: float, sign: int) -> float:
        increasing = self.increasing or self.operations
        if name in _ENHANCEMENTS:
            return max(0.1, 1 + sign * 0.9 * level) if increasing else 0.1 + 1.8 * level
        bits, threshold = int(4 * level), min(256, int(256 * level))
        amounts = {
            "rotate": sign * 30 * level,
            "shear": sign * 0.3 * level,
            "slide": sign * 0.45 * level,
            "posterize": 4 - bits if increasing else bits,
            "solarize": 256 - threshold if increasing else threshold,
            "solarize_add": min(128, int(110 * level)),
            "desaturate": min(1, 0.5 + 0.5 * level),
            "blur": min(2, 0.1 + 1.9 * level),
        }
        return amounts.get(_without_axis(name), 0)


class TrivialAugmentWide:
    """torchvision's: one of 14 operations, at one of 31 strengths."""

    draws = 3
    _OPERATIONS = (*_SHARED, *_SHIFTS, "identity")

    def steps(self, draws: Sequence[float]) -> list[Step]:
        name = self._OPERATIONS[int(draws[0] * len(self._OPERATIONS))]
        level, sign = int(draws[1] * 31) / 30, -1 if draws[2] < 0.5 else 1
        amounts = {
            "rotate": sign * 135 * level,
            "shear": sign * 0.99 * level,
            "shift": sign * int(32 * level),
            "posterize": 8 - round(6 * level),
            "solarize": 255 * (1 - level),
        }
        amounts |= dict.fromkeys(_ENHANCEMENTS, 1 + sign * 0.99 * level)
        return [(name, amounts.get(_without_axis(name), 0))]


@dataclasses.dataclass(frozen=True)
class ColorJitter:
    """torchvision's: brightness, contrast, saturation and hue, by uniform amounts, in a random order."""

    strengths: tuple[float, ...]
    draws = 8

    def steps(self, draws: Sequence[float]) -> list[Step]:
        ranked = []
        for i, strength in enumerate(self.strengths):
            name = ("brightness", "contrast", "saturation", "hue")[i]
            low, high = (-strength, strength) if name == "hue" else (max(0, 1 - strength), 1 + strength)
            if strength:
                ranked.append((draws[4 + i], (name, low + (high - low) * draws[i])))
        return [step for _, step in sorted(ranked)]


def _without_axis(name: str) -> str:
    return name.removesuffix("_x").removesuffix("_y")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugmentImage(RandomMapTransform):
    """Changes uint8 `images` at random: by a policy, then by colour jitter.

    Attributes:
        policy: A timm RandAugment string, such as `rand-m9-mstd0.5-inc1`, or `trivial_augment_wide`.
        color_jitter: One strength, or `[brightness, contrast, saturation]`, or those and a hue of up to 0.5.
        interpolation: For rotating, shearing and shifting, with `decode_image`'s choices.
        fill: The colour of what those uncover.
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
        slots.require_images(spec)
        return Bound(spec, functools.partial(self._augment, context, slots.has_slots(spec)))

    def _augment(self, context: TransformContext, has_slots: bool, batch: Batch) -> Batch:
        images = np.require(batch["images"], requirements=["C", "W"])
        strengths = self.color_jitter or 0.0
        jitter = ColorJitter(strengths if isinstance(strengths, tuple) else (strengths,) * 3)
        policy = self._policy
        used = slots.in_use(batch) if has_slots else batch["row_mask"][:, None]
        draws = 1 + jitter.draws + (policy.draws if policy else 0)
        numbers = context.uniform(batch, used.shape[1] * draws).reshape(-1, draws)
        each, filled = images.reshape(-1, *images.shape[-3:]), np.flatnonzero(used)
        filters = resample.chosen_filters(self.interpolation, numbers[filled, 0]).tolist()
        work = []
        for slot, interpolation, own in zip(
            filled.tolist(), filters, numbers[filled, 1:].tolist(), strict=True
        ):
            steps = policy.steps(own[jitter.draws :]) if policy else []
            if steps := steps + jitter.steps(own) if self.color_jitter else steps:
                work.append([prepared(each[slot], *step, interpolation, self.fill) for step in steps])
        in_shares(_operate, work, context.threads)
        return {"images": images}


def _operate(images: Sequence[list[Callable[[], object]]]) -> None:
    for operations in images:
        for operation in operations:
            operation()
