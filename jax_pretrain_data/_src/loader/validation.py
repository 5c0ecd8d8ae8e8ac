"""The settings of a validation run: one pass, in stored order, over the records that `holdout` sets aside."""

import dataclasses
import functools
from typing import Any, ClassVar

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.sources.source import Source


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValidationSettings(Settings):
    """Settings that give the held-out records. Their states and those of training do not mix.

    Attributes:
        may_fail: Sources without weight in the training run's last stage. They give no rows if they fail.
    """

    may_fail: tuple[str, ...] = ()

    is_validation: ClassVar[bool] = True

    @functools.cached_property
    def retired(self) -> set[str]:
        return set(self.may_fail)


def holds_out(run: Run) -> bool:
    return any(rows.context.holdout for rows in run.sources)


def check_held_out(validation: Run, training: Run) -> None:
    """Refuses overrides with which validation would give records that are trained on."""
    shares = {rows.context.name: rows.context.holdout or 0 for rows in training.sources}
    for rows in validation.sources:
        name, share = rows.context.name, rows.context.holdout or 0
        if len(rows) and share > shares.get(name, share):
            raise ConfigError(
                f"holdout: {share} is above the {shares[name]} that training holds out of source {name!r}, "
                "so validation would give records that are trained on. Lower it."
            )


def validation_settings(settings: Settings) -> ValidationSettings:
    """The validation settings for a command that has not opened the training run."""
    return ValidationSettings(**validation_keys(settings), may_fail=tuple(sorted(settings.retired)))


def validation_keys(settings: Settings) -> dict[str, Any]:
    """A training run's keys for one pass in stored order, without its weights, budgets or stages."""
    if not settings.holdout and not any(map(_has_holdout, settings.sources.values())):
        raise ConfigError("holdout: validation needs held-out records. Set it, as in holdout: 0.001")
    sources = {name: in_stored_order(_once(source)) for name, source in settings.sources.items()}
    one_pass = {"sources": sources, "shuffle": False, "epochs": 1, "remainder": "pad", "stages": ()}
    one_pass["packing"] = unshuffled(settings.packing)
    if settings.micro_batch:  # Balancing would reorder a batch's rows.
        one_pass["micro_batch"] = dataclasses.replace(settings.micro_batch, balance="none", regroup=None)
    keys = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Settings)}
    return keys | one_pass | dict.fromkeys(("steps", "tokens", "weights"))


def _once(source: Any) -> Any:
    if isinstance(source, Source) and (source.repeat or source.max_epochs):
        return dataclasses.replace(source, repeat=None, max_epochs=None)
    return source


def in_stored_order(source: Any) -> Any:
    """A source without `shuffle_documents`, which a source that it wraps may have too."""
    if not isinstance(source, Source):
        return source
    changes = {
        key: changed
        for key, change in (("packing", unshuffled), ("source", in_stored_order))
        if (changed := change(getattr(source, key, None))) is not getattr(source, key, None)
    }
    return dataclasses.replace(source, **changes) if changes else source


def unshuffled(packing: Any) -> Any:
    """A `Packing` without `shuffle_documents`. None stays None."""
    is_shuffled = getattr(packing, "shuffle_documents", None)
    return dataclasses.replace(packing, shuffle_documents=None) if is_shuffled else packing


def _has_holdout(source: Any) -> bool:
    """Whether a source sets `holdout`, or wraps one that does, as `Packing.rows` may."""
    return isinstance(source, Source) and bool(
        getattr(source, "holdout", None) or _has_holdout(getattr(source, "source", None))
    )
