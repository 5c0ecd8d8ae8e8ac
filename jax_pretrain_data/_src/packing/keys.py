"""The settings that the packers follow."""

import dataclasses
from typing import ClassVar, Literal, Self

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import Options, Size, TokenId
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.packing.attachments import Attachment

_NOT_FOR_CONCAT = ("max_segments", "overlong")
_SHORTEST_ROW_OF_PAIRS = 4  # Each side needs a token to train, and one to predict it from.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackingKeys(Options):
    """The base of the public `Packing`, which describes these keys and adds those of attachments."""

    length: Size | None = None
    max_length: Size | None = None
    method: Literal["concat", "best_fit", "none"] | None = None
    pad_id: TokenId | None = None
    max_segments: Size | None = None
    overlong: Literal["error", "drop", "truncate", "split"] | None = None
    shuffle_documents: bool | None = None

    _SAME_FOR_ALL_SOURCES: ClassVar[tuple[str, ...]] = ("max_length",)

    def _attachments(self, documents: Documents, context: Context) -> tuple[Attachment, ...]:
        """The attachments that a source's rows have fields for, whether or not its documents carry them."""
        return ()

    def _validate(self) -> None:
        if self.length:
            self._check_length(self.length)
        for key in _NOT_FOR_CONCAT:
            if self.method == "concat" and getattr(self, key) is not None:
                raise ConfigError(f"{key}: method concat cuts records anywhere. Remove it, or use best_fit.")
        if self.shuffle_documents and self.method not in (None, "concat"):
            raise ConfigError(
                f"shuffle_documents: it is for method concat, and {self.method} shuffles documents anyway. "
                "Remove it."
            )

    def _check_shuffling(self, context: Context, *, has_window: bool) -> None:
        if self.shuffle_documents and not context.shuffle:
            raise ConfigError(
                "packing.shuffle_documents: it needs a Loader with `shuffle: true`. For the stored order, "
                "set it to false."
            )
        if self.shuffle_documents and has_window:
            raise ConfigError(
                f"packing.shuffle_documents: it reads documents from anywhere, but source {context.name!r} "
                "has a shuffle_window or shuffle_lanes to keep reads together. Remove those, or give the "
                "source `packing: {shuffle_documents: false}`."
            )

    def _check_length(self, length: int) -> None:
        if self.max_length and self.max_length % length:
            raise ConfigError(
                f"length: {length} does not divide packing.max_length, {self.max_length}. Choose one that "
                "does. Only a new run can have another max_length."
            )

    def _check_for_pairs(self, source: str) -> None:
        reason = f"source {source!r} holds pairs, whose sides are two segments of one row"
        if self.method == "concat":
            raise ConfigError(f"packing.method: {reason}, but concat cuts anywhere. Use best_fit or none.")
        if self.overlong == "split":
            raise ConfigError(f"packing.overlong: {reason}, so they cannot be split. Use drop or truncate.")
        if self.method == "best_fit" and (self.max_segments is None or self.max_segments % 2):
            raise ConfigError(
                f"packing.max_segments: {reason}. Set it to an even number: twice the pairs a row."
            )
        if (self.length or 0) < _SHORTEST_ROW_OF_PAIRS:
            raise ConfigError(f"packing.length: {reason}. Set it to at least {_SHORTEST_ROW_OF_PAIRS}.")

    def _over(self, run: "PackingKeys | None") -> Self:
        """These settings, completed from the run's."""
        if run and self.length not in (None, run.length):
            raise ConfigError(
                f"packing.length: a source has {self.length} and the run {run.length}, but all rows have "
                "one length. Remove the source's."
            )
        for key in self._SAME_FOR_ALL_SOURCES:
            if run and getattr(self, key) not in (None, getattr(run, key)):
                raise ConfigError(f"packing.{key}: it holds for all sources. Move it to the run's packing.")
        inherited = dataclasses.asdict(run) if run else {}
        if self.method == "concat":
            inherited |= dict.fromkeys(_NOT_FOR_CONCAT)
        elif self.method:
            inherited["shuffle_documents"] = None
        own = {key: value for key, value in dataclasses.asdict(self).items() if value is not None}
        keys = inherited | own
        for key in ("length", "method"):
            if keys.get(key) is None:
                raise ConfigError(f"packing.{key}: this key is required. Add it.")
        return type(self)(**keys)
