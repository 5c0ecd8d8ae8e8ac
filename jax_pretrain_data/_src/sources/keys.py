"""The run's keys that say how every source turns its records into rows. They decide the attachments."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypedDict

import pydantic

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import OPAQUE, Options
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.packing.attachments import Attachment
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.sources.images import Images
from jax_pretrain_data._src.sources.opening import MaybePacking, Opening
from jax_pretrain_data._src.sources.raw_columns import RawColumns
from jax_pretrain_data._src.sources.source import Source, list_artifacts, open_rows
from jax_pretrain_data._src.text.options import ContentOptions, ImageTokens, Tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Packing(PackingKeys):
    """How records of tokens become rows.

    Attributes:
        length: Tokens per row. Required.
        method: Required. `concat` joins records and cuts anywhere, `best_fit` packs whole records, and `none`
            gives each a row.
        overlong: For a record longer than a row: `error` (the default), `drop`, `truncate` or `split`. Not
            for `concat`.
        max_segments: The most records in a `best_fit` row. Required for fields with a value per segment.
        shuffle_documents: Whether `concat` joins records in a random order, which changes each epoch.
        max_length: A multiple of every stage's `length`. It changes the order, so that `concat` sources can
            continue across a change of length.
        pad_id: The token in padding; by default 0.
        max_images: The most images in a row, up to 1,024, for all sources.
    """

    max_images: Annotated[int, pydantic.Field(gt=0, le=1024)] | None = None

    _SAME_FOR_ALL_SOURCES: ClassVar[tuple[str, ...]] = ("max_length", "max_images")

    def _attachments(self, documents: Documents, context: Context) -> tuple[Attachment, ...]:
        raw_columns = RawColumns.wanted(documents, context)
        if self.max_images:
            count = context.reading.image_tokens.count if context.reading.image_tokens else 0
            return (Images(self.max_images, count, context.reading.needs_image_sizes), *raw_columns)
        if Images.name in documents.spec.attachments:
            raise ConfigError(f"packing.max_images: source {context.name!r} has images. Set it.")
        return raw_columns

    def rows(self, source: Any, *, tokenizer: Tokenizer | None = None) -> "PackedSource":
        """A Grain source of `source`'s packed rows, in stored order.

        Rows keep fields with a leading underscore, which `transforms.NextToken` uses and removes.
        """
        repeat = source.repeat if isinstance(source, Source) else None
        max_epochs = source.max_epochs if isinstance(source, Source) else None
        return PackedSource(
            source=source, packing=self._over(None), tokenizer=tokenizer, repeat=repeat, max_epochs=max_epochs
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedSource(Source):
    """What `Packing.rows` returns."""

    source: Any = dataclasses.field(metadata=OPAQUE)
    packing: Packing
    tokenizer: Tokenizer | None

    _can_shrink: ClassVar[bool] = True

    def _open(self, context: Context, packing: MaybePacking) -> Opening:
        context = context.with_tokenizer(self.tokenizer)
        return Opening(
            functools.partial(open_rows, self.source, context, self.packing),
            functools.partial(list_artifacts, self.source, context, self.packing),
        )

    def _options_in_state(self, rows: Rows) -> dict[str, Any]:
        encoder = rows.context.encoder if self.tokenizer else None
        return {
            "format": "PackedSource",  # Saved states hold this word.
            "source": self.source._fingerprint() if isinstance(self.source, Source) else {},
            "packing": self.packing._fingerprint(),
            "tokenizer": encoder and encoder.identity,
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowKeys(Options):
    """The top-level keys that turn records into rows of tokens.

    Attributes:
        tokenizer: How text becomes tokens. A bare name stands for `{path: name}`.
        image_tokens: What an image in a conversation becomes.
        packing: How records become rows. Without it, a record's numeric columns are its row.
    """

    tokenizer: Tokenizer | None = None
    image_tokens: ImageTokens | None = None
    packing: Packing | None = None

    @property
    def reading(self) -> ContentOptions:
        """The run's part of how records are read. A source adds its own keys."""
        return ContentOptions(image_tokens=self.image_tokens)

    def _validate(self) -> None:
        if self.packing:
            self.packing._over(None)
        if bool(self.image_tokens) != bool(self.packing and self.packing.max_images):
            raise ConfigError(
                f"{'packing.max_images' if self.image_tokens else 'image_tokens'}: images in conversations "
                "need both image_tokens and the run's packing.max_images. Set it."
            )


class RowKeywords(TypedDict, total=False):
    """`RowKeys` as keywords of `Loader`, for editors and type checkers."""

    tokenizer: Tokenizer | Mapping[str, Any] | str | os.PathLike[str] | None
    image_tokens: ImageTokens | Mapping[str, Any] | None
    packing: Packing | Mapping[str, Any] | None
