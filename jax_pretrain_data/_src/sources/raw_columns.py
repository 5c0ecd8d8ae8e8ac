"""The `raw_columns` of users' transforms under packing, as an attachment: each segment's stored values.

The token cache does not hold them, so a row reads its records again. `StoredRecords` does that for images
too.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import Parts
from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError, quoted, suggest
from jax_pretrain_data._src.core.spec import IMAGE_COUNT, IMAGES, RAW, STANDARD, Batch, Field
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import RECORDS, Documents
from jax_pretrain_data._src.corpus.image_paths import ImagePaths
from jax_pretrain_data._src.corpus.manifest import hash_files, read_whole
from jax_pretrain_data._src.corpus.preprocess import Preprocessing
from jax_pretrain_data._src.corpus.shard_records import ShardRecords, by_number
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.corpus.tokens.manifest import describe_each
from jax_pretrain_data._src.corpus.tokens.shards import TokenShard
from jax_pretrain_data._src.derived import Artifact, Part
from jax_pretrain_data._src.packing.attachments import Attachment, RowContents
from jax_pretrain_data._src.text.columns import Columns
from jax_pretrain_data._src.text.images import images_of
from jax_pretrain_data._src.text.options import ContentOptions


def segment_columns(transforms: Sequence[Any], options: ContentOptions) -> frozenset[str]:
    """The `raw_columns` of users' transforms, but for fields. Our own transforms take one record a row."""
    outside = (item for item in transforms if not type(item).__module__.startswith("jax_pretrain_data."))
    fields = {*STANDARD, *(["image"] if options.image_tokens else [])}
    return frozenset(name for item in outside for name in item.raw_columns) - fields


@dataclasses.dataclass(frozen=True)
class RawColumns(Attachment):
    """Gives each row a list for each of `columns`, with a value for each of its segments."""

    columns: tuple[str, ...]

    name = RECORDS

    @classmethod
    def wanted(cls, documents: Documents, context: Context) -> tuple["RawColumns", ...]:
        """This attachment, unless the transforms name no columns but those that are fields anyway."""
        spec = documents.spec
        names = sorted(context.segment_columns.difference(spec.token_fields, spec.record_fields))
        if names and not spec.has_records:
            raise ConfigError(
                f"raw_columns: a transform wants {quoted(names[0])}, but source {context.name!r} has only "
                "its tokens, as bare ids and exports do. Read the original records, or use keep_columns."
            )
        return (cls(tuple(names)),) if names else ()

    @property
    def fields(self) -> Mapping[str, Field]:  # type: ignore[override]
        return dict.fromkeys(self.columns, RAW)

    def is_in(self, documents: Documents) -> bool:
        return True

    def write(self, rows: RowContents, out: Batch) -> None:
        records, is_read = rows.segments.pieces.records, rows.lengths > 0
        if rows.tokens.excluded is not None:
            is_read[rows.tokens.excluded] = False
        distinct = np.unique(records[is_read])
        stored = dict(zip(distinct.tolist(), rows.documents.attached(self.name, distinct), strict=True))
        for number, record in stored.items():
            self._check(record, rows.documents, number)
        of_pieces: list[Any] = [
            stored[n] if read else {} for n, read in zip(records.tolist(), is_read, strict=True)
        ]
        bounds = rows.segments.bounds.tolist()
        for slot, start, stop in zip(rows.slots.tolist(), bounds, bounds[1:], strict=False):
            # A piece without tokens is no segment, unless it is all that its row has.
            own = [of_pieces[piece] for piece in range(start, stop) if rows.lengths[piece]] or [{}]
            for name in self.columns:
                out[name][slot] = [record.get(name) for record in own]

    def _check(self, record: Any, documents: Documents, number: int) -> None:
        if isinstance(record, BadContent):
            raise DataError(f"{documents.locate(number)}: {record}")
        for name in self.columns:
            if name not in record:
                fix = suggest(name, map(str, record)) if record else "Add it."
                raise DataError(
                    f"{documents.locate(number)}: it has no {quoted(name)}, which a transform's raw_columns "
                    f"names. {fix}"
                )

    def warmup(self, out: Batch) -> None:
        for name in self.columns:
            for row, segment_ids in enumerate(out["segment_ids"]):
                out[name][row] = [None] * int(segment_ids.max())


class StoredRecords:
    """Reads the records of a format's documents again, for their images or raw columns: their `Originals`."""

    def __init__(
        self,
        shards: Sequence[Shard],
        columns: Columns,
        preprocess: Sequence[Any],
        raw_columns: Collection[str],
        context: Context,
    ) -> None:
        self._shards, self._stored_names = (
            shards,
            {name: (columns or {}).get(name, name) for name in raw_columns},
        )
        self._preprocessing = Preprocessing(columns, preprocess, context.encoder)
        self._options, self._paths = context.reading, ImagePaths(context.image_root, context.files)
        has_images = bool(context.reading.image_tokens)  # They may be in any column.
        context = dataclasses.replace(
            context,
            shows_all_columns=has_images,
            raw_columns=frozenset(self._stored_names.values()),
            shows_numbers=False,
        )
        self.records = ShardRecords(shards, None, context)

    def attached(self, name: str, records: np.ndarray, files: Parts) -> list[Any]:
        """Each record's images, as bytes or paths, or else the record with its raw columns renamed."""
        read = self.records.read(records)
        if name == IMAGES:
            return list(map(self._images, read, files.holding(records).tolist()))
        return [record if isinstance(record, BadContent) else self._renamed(record) for record in read]

    def _images(self, stored: Any, shard: int) -> list[Any]:
        images = images_of(self._preprocessing.apply(stored), self._preprocessing.columns, self._options)
        return [self._paths.rooted_image(image, self._shards[shard].file) for image in images]

    def _renamed(self, record: Mapping[str, Any]) -> dict[str, Any]:
        others = {name: value for name, value in record.items() if name not in self._stored_names}
        return others | {
            name: record[stored] for name, stored in self._stored_names.items() if stored in record
        }


def stored_records(
    tokens: Sequence[TokenShard], shards: Sequence[Shard], context: Context, *, has_raw_columns: bool
) -> Artifact:
    """What `StoredRecords` needs to read each shard. Only tokenising shows whether a source has images."""
    context = dataclasses.replace(context, shows_all_columns=True)

    def build(number: int) -> None:
        hash_files(read_whole([tokens[number]], context), context)
        len(by_number(shards[number], context))

    def parts() -> list[Part]:
        describe_each(tokens, context)
        is_read = has_raw_columns or any(
            IMAGE_COUNT in shard.summary.layout.record_fields for shard in tokens
        )
        return [Part(number, shard.file.size) for number, shard in enumerate(shards) if is_read]

    name = "records with raw columns" if has_raw_columns else "records with images"
    return Artifact(name, build, parts, sum(shard.file.size for shard in shards))
