"""The keys that decide what is made of a record, besides `columns` and the tokenizer."""

import dataclasses
from typing import Any, Literal, NamedTuple

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import Options, Size

TrainOn = Literal["assistant", "last"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageTokens(Options):
    """What each image of a conversation becomes: `before`, `count` times `token`, and `after`.

    Attributes:
        token: The placeholder, whose embeddings a model replaces with the image's features.
        count: How many features its encoder gives for an image.
        before: Text, which may spell control tokens. Likewise `after`.
        marker: What the chat template writes for an image. By default, `token`.
    """

    token: str
    count: Size
    before: str = ""
    after: str = ""
    marker: str | None = None

    def _validate(self) -> None:
        for key in ("token", "marker"):
            if getattr(self, key) == "":
                raise ConfigError(f"{key}: it is empty. Give a token, such as <image>.")
        for key in ("before", "after"):
            if self.token in getattr(self, key):
                raise ConfigError(f"{key}: it holds the placeholder, which `count` repeats. Remove that.")
        if self.marker == self.token:  # Writing out the default changes no token, and so no cache key.
            object.__setattr__(self, "marker", None)


class Reading(NamedTuple):
    train_on: TrainOn = "assistant"
    keep_columns: tuple[str, ...] = ()
    pairs: bool = False
    image_tokens: ImageTokens | None = None

    @property
    def keys_set(self) -> dict[str, Any]:
        """JSON values for cache keys, to which a key that is left unset must add nothing."""
        return {
            key: value._fingerprint() if isinstance(value, Options) else value
            for key, value in self._asdict().items()
            if value != self._field_defaults[key]
        }


AS_USUAL = Reading()
