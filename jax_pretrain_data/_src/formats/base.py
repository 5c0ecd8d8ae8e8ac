"""`Format`, the base of formats: the keys that they share, and the way from their shards to a `Listing`.

A subclass only lists its shards. A `Listing` is a source that can be opened, or asked what it would build,
and `RecordSource._open` asks for one: with `_listing` for a run without `packing`, whose records stay as they
are stored, and with `_packed_listing` for documents. Their tokens are read in place if the files hold ids in
ranges, and otherwise from the token cache.
"""

import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any, ClassVar, cast

from jax_pretrain_data._src import transforms
from jax_pretrain_data._src.core.errors import ConfigError, prefixed, quoted
from jax_pretrain_data._src.core.named_classes import code_of, make_named
from jax_pretrain_data._src.core.options import LOCATION, OPAQUE, Paths
from jax_pretrain_data._src.corpus import preprocess
from jax_pretrain_data._src.corpus.attributes import Attributes
from jax_pretrain_data._src.corpus.content_hash import ContentRule
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.listing import Listing
from jax_pretrain_data._src.corpus.partitions import with_partitions
from jax_pretrain_data._src.corpus.records import Records
from jax_pretrain_data._src.corpus.shard_list import ALL_READ, Unread
from jax_pretrain_data._src.corpus.shard_records import ShardRecords, list_records
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.corpus.share import EmptyShare, reached_by, share_of
from jax_pretrain_data._src.corpus.tokens.cached import CachedTokens, token_caches
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.corpus.tokens.manifest import token_artifacts
from jax_pretrain_data._src.corpus.tokens.ranges import IndexedTokens, TokenRangeShard
from jax_pretrain_data._src.corpus.tokens.shards import TokenShard
from jax_pretrain_data._src.derived import Artifact
from jax_pretrain_data._src.formats.random_access import NumberedShard, RangeShard
from jax_pretrain_data._src.sources.keys import Packing
from jax_pretrain_data._src.sources.opening import MaybePacking
from jax_pretrain_data._src.sources.raw_columns import StoredRecords, stored_records
from jax_pretrain_data._src.sources.source import FileSource
from jax_pretrain_data._src.storage import splits
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths import find_files, has_suffix, has_text_suffix
from jax_pretrain_data._src.text.columns import content_columns
from jax_pretrain_data._src.text.keep_columns import check_kept_names
from jax_pretrain_data._src.text.options import ContentOptions, TrainOn
from jax_pretrain_data._src.transforms.base import BatchTransform


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format(FileSource):
    """A frozen dataclass, whose fields are its keys in YAML. It only turns files into shards.

    Their records may hold text, chat, instruction pairs or token ids, which are told apart by their columns.
    Set the class attribute `suffixes` to the endings of the files to read from a folder. Cache keys hold the
    source text of the format and its shards, so change the class attribute `version` after any other edit.

    Attributes:
        packing: Overrides keys of the run's `packing`, except `length`, `max_length` and `max_images`.
        columns: Our name for a column, mapped to the file's: `{text: content}`.
        preprocess: Transforms of records, run once as the token cache is built. It needs `packing`.
        train_on: `assistant` trains on every answer of a conversation, and `last` on the last. Like the next
            two keys, it needs `packing`.
        keep_columns: Columns of numbers or booleans, per token or per record, to carry into rows.
        pairs: Whether each record has a `chosen` and a `rejected` answer.
        attributes: JSON Lines or Parquet files with more columns for `where` and `keep_columns`, record for
            record.
        image_root: The folder that image paths start from and may not leave; by default the record's.
    """

    packing: Packing | None = None
    columns: dict[str, str] | None = None
    preprocess: Sequence[Any] | None = dataclasses.field(default=None, metadata=OPAQUE)
    train_on: TrainOn = "assistant"
    keep_columns: tuple[str, ...] = ()
    attributes: Paths | None = dataclasses.field(default=None, metadata=LOCATION)
    pairs: bool = False
    image_root: str | os.PathLike[str] | None = dataclasses.field(default=None, metadata=LOCATION)

    suffixes: ClassVar[tuple[str, ...]] = ()
    version: ClassVar[int | str] = 0

    def shards(self, files: FileSystem) -> Sequence[Shard]:
        """By default, a `shard` of each file that `path` stands for.

        Define it in place of `shard` and `suffixes` if one file lists the others, or files have companions.
        `files.as_listed().file(path)` finds a companion without another request to a bucket.
        """
        return [self.shard(file) for file in find_files(files, self.path, has_text_suffix(*self.suffixes))]

    def shard(self, file: File) -> Shard:
        """The shard of one file. It must read nothing yet."""
        raise ConfigError(f"format: {type(self).__name__} has neither `shard` nor `shards`. Define one.")

    def _validate(self) -> None:
        super()._validate()
        check_kept_names(self.keep_columns)
        if self.preprocess is not None:
            object.__setattr__(self, "preprocess", _record_transforms(self.preprocess) or None)

    def _fingerprint(self) -> dict[str, Any]:
        options = super()._fingerprint()
        if self.preprocess:
            options["preprocess"] = [preprocess.describe(transform) for transform in self.preprocess]
        return options | ({"version": self.version} if self.version else {})

    def _own_keys(self) -> dict[str, Any]:
        shared_keys = {field.name for field in dataclasses.fields(Format)}
        return {key: value for key, value in self._keys().items() if key not in shared_keys}

    def _place(self) -> list[Any]:
        """A format's own keys may choose among the files and order them, as TFDS's `split` does."""
        own = self._own_keys()
        return [*super()._place(), {key: value for key, value in self._fingerprint().items() if key in own}]

    def _own_context(self, context: Context) -> Context:
        context = super()._own_context(context)
        keeps_attributes = bool(self.attributes and self.keep_columns)
        return dataclasses.replace(context, scans_records=context.scans_records or keeps_attributes)

    def _shards(self, context: Context) -> Sequence[Shard]:
        compared = self._filters().names
        with splits.chosen_by(compared):
            shards = self.shards(context.files)
        default = [type(self).__name__, self.version, self._own_keys()]
        by_class = functools.cache(lambda kind: [*default, code_of(type(self)), code_of(kind)])
        for shard in shards:
            if shard.settings is None:
                shard.settings = by_class(type(shard))
            elif self.version:
                shard.settings = [*shard.settings, self.version]
        if self.where:
            context.files.map(lambda shard: shard.watch_every_file(), shards)
        shards = with_partitions(shards, compared, {*self.keep_columns, *(self.columns or {}).values()})
        if self.attributes and (self.where or self.keep_columns):
            with splits.chosen_by(compared), prefixed("attributes: "):
                sets = _attribute_sets(self.attributes, len(shards), context.files)
            Attributes(shards, sets, self.keep_columns, context)
        return shards

    def _options_in_state(self, rows: Any) -> dict[str, Any]:
        options = super()._options_in_state(rows)
        records = self.attributes and (getattr(rows, "documents", None) or getattr(rows, "records", None))
        if records and (attributes := records.shard_list[0].attributes):
            options["attributes"] = attributes.source.content_hash
        return options

    def _content_options(self, shards: Sequence[Shard] = ()) -> ContentOptions:
        """What to take from the records themselves, and not from their attribute files."""
        apart = shards[0].attributes.source.kept if shards and shards[0].attributes else ()
        return ContentOptions(
            self.train_on, tuple(name for name in self.keep_columns if name not in apart), self.pairs
        )

    def _listing(self, context: Context) -> Listing:
        if key := next(iter(self._content_options().keys_set), None):
            raise ConfigError(f"{key}: it says how records are packed, which needs `packing`. Set that.")
        if self.preprocess:
            raise ConfigError(
                "preprocess: it runs when the token cache is built, which needs `packing`. Set that, or "
                "change rows in the run's `transforms`."
            )
        shards = self._shards(context)
        if stored := self._stored_tokens(shards, context, is_packed=False):
            return self._list_tokens(stored, shards, context)
        before_reading = functools.cache(lambda: self._before_reading_records(shards, context))

        def open_records(context: Context) -> Records:
            before_reading()
            records = ShardRecords(shards, self.columns, context, image_root=str(self.image_root or ""))
            if shards[0].attributes:
                shards[0].attributes.source.open(context)
            return records

        stored_names = frozenset((self.columns or {}).get(name, name) for name in context.raw_columns)
        context = dataclasses.replace(context, raw_columns=stored_names)
        return _with_attributes(list_records(shards, open_records, context, self.columns, before_reading))

    def _stored_tokens(
        self, shards: Sequence[Shard], context: Context, *, is_packed: bool
    ) -> list[TokenShard]:
        """The shards, if their tokens are read in place."""
        if self.preprocess or not all(isinstance(shard, TokenShard | TokenRangeShard) for shard in shards):
            return []
        if not is_packed and all(isinstance(shard, RangeShard | NumberedShard) for shard in shards):
            return []
        if self.columns and any(
            self.columns != {"input_ids": getattr(shard, "column", None)} for shard in shards
        ):
            raise ConfigError("columns: these files hold only token ids, and no columns. Remove it.")
        if key := next(iter(self._content_options(shards).keys_set), None):
            raise ConfigError(f"{key}: these files are read in place, as token ids alone. Remove it.")
        return [
            IndexedTokens(shard, context) if isinstance(shard, TokenRangeShard) else cast(TokenShard, shard)
            for shard in shards
        ]

    def _before_reading_records(self, shards: Sequence[Shard], context: Context) -> None:
        """Gives the shards whatever only all of them together decide."""

    def _with_content_options(self, shards: Sequence[Shard], context: Context) -> Context:
        options = self._content_options(shards)._replace(image_tokens=context.reading.image_tokens)
        return dataclasses.replace(context, reading=options, image_root=str(self.image_root or ""))

    def _token_caches(self, shards: Sequence[Shard], context: Context) -> list[CachedTokens]:
        context = self._with_content_options(shards, context)
        context.files.map(lambda shard: shard.watch_every_file(), shards)
        if not self.preprocess:
            columns = content_columns(self.columns, context.reading, context.segment_columns)
            return token_caches(shards, columns, context)
        described = preprocess.cache_description(self.preprocess)
        shards = [
            preprocess.Preprocessed(shard, self.columns, self.preprocess, described, context.encoder)
            for shard in shards
        ]
        # The columns have their new names by then, and those that the user named still decide the content.
        return token_caches(shards, self.columns and {name: name for name in self.columns}, context)

    def _packed_listing(self, context: Context) -> Listing:
        shards = self._shards(context)
        if stored := self._stored_tokens(shards, context, is_packed=True):
            return self._list_tokens(stored, shards, context)
        shards, unread = self._to_tokenise(shards, context)
        if unread is not ALL_READ:  # The whole source's manifests stay beside these.
            context = dataclasses.replace(context, place=[context.place, self.records or context.shrink_to])
            if shards[0].attributes:
                shards[0].attributes.source.narrow(shards, unread)
        return self._list_tokens(self._token_caches(shards, context), shards, context, unread)

    def _to_tokenise(self, shards: Sequence[Shard], context: Context) -> tuple[Sequence[Shard], Unread]:
        """The shards, as far as `records` or `shrink_to` reaches, and the rest."""
        if self.fraction or any(shard.has_a_file_a_record for shard in shards):
            return shards, ALL_READ
        if self.records:  # With images, the size of all records decides the order.
            has_images = context.reading.image_tokens
            return (shards, ALL_READ) if has_images else reached_by(shards, self.records[1], context)
        return share_of(shards, context) if context.shrink_to else (shards, ALL_READ)

    def _list_tokens(
        self,
        tokens: Sequence[TokenShard],
        shards: Sequence[Shard],
        context: Context,
        unread: Unread = ALL_READ,
    ) -> Listing:
        """`shards` has the format's own for each of `tokens`."""
        rule = ContentRule(self.columns, has_images=bool(context.reading.image_tokens))
        is_cached = isinstance(tokens[0], CachedTokens)  # Otherwise the files hold only ids.
        raw_columns = context.segment_columns.difference(self.keep_columns) if is_cached else ()

        def open_documents(context: Context) -> Documents:
            for_content = self._with_content_options(shards, context)
            documents = ShardDocuments(tokens, shards, context, unread=unread)
            if raw_columns or documents.spec.attachments:
                keys = self.columns, self.preprocess or (), raw_columns
                documents.attach(StoredRecords(shards, *keys, for_content))
            if unread.is_share and not documents.lengths.token_count:
                raise EmptyShare.of(context)
            return documents

        def inputs() -> list[Artifact]:
            artifacts = token_artifacts(tokens, context)
            if raw_columns or context.reading.image_tokens:
                for_content = self._with_content_options(shards, context)
                artifacts.append(
                    stored_records(tokens, shards, for_content, has_raw_columns=bool(raw_columns))
                )
            return artifacts

        size = sum(shard.bytes_to_read for shard in shards)
        return _with_attributes(Listing(context, open_documents, size, inputs, shards, content_rule=rule))

    def _packing(self, run: MaybePacking, context: Context) -> MaybePacking:
        return (self.packing or Packing())._over(run) if self.packing or run else None


def _attribute_sets(paths: Any, count: int, files: FileSystem) -> list[list[Shard]]:
    """One set of attribute files, or one for each item of a list whose items all have `count` files."""
    from jax_pretrain_data._src.formats import Arrow, Json  # They are subclasses of `Format`.

    is_table, is_json = has_suffix(".parquet"), has_text_suffix(*Json.suffixes)

    def shards(path: Any) -> list[Shard]:
        first = find_files(files, path, lambda file: is_table(file) or is_json(file))[0]
        return list((Arrow if is_table(first) else Json)(path=path).shards(files))

    sets = [shards(path) for path in (paths if isinstance(paths, tuple) else [paths])]
    return sets if all(len(found) == count for found in sets) else [list(itertools.chain(*sets))]


def _with_attributes(listing: Listing) -> Listing:
    """Adds the artifacts of the shards' attribute files, if they have any."""
    if not (first := listing.shards[0].attributes):
        return listing
    return dataclasses.replace(listing, inputs=lambda: cast(Any, listing.inputs)() + first.source.artifacts())


def _record_transforms(listed: Any) -> tuple[Any, ...]:
    """The objects that the `preprocess` key stands for."""
    if not isinstance(listed, list | tuple):
        raise ConfigError(f"preprocess: got {quoted(listed)}, but it must be a list of transforms.")
    made = []
    for number, given in enumerate(listed):
        transform = make_named(given, f"preprocess.{number}", "kind", transforms, preprocess.BASES)
        if isinstance(transform, BatchTransform) or not isinstance(
            transform, tuple(preprocess.BASES.values())
        ):
            raise ConfigError(
                f"preprocess.{number}: got {quoted(transform)}, but it must be a transform of records: "
                f"{' or '.join(preprocess.BASES)}. One of batches goes in the run's `transforms`."
            )
        made.append(transform)
    return tuple(made)
