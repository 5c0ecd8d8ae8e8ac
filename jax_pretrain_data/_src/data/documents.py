"""Records as sequences of tokens, which is what gets packed."""

import abc
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from jax_pretrain_data._src.data.content_hash import hash_of_ids, hash_with_numbers
from jax_pretrain_data._src.data.length_index import LengthIndex, Pieces
from jax_pretrain_data._src.data.records import Collection
from jax_pretrain_data._src.spec import CHOSEN_LENGTH, IMAGE_COUNT

_HASHED_TOKENS = 1 << 16  # A record may have 2^30, and these tell it from the others.


class Tokens(NamedTuple):
    """Pieces of records, joined."""

    ids: np.ndarray  # any integer type, with values that fit int32
    bounds: np.ndarray  # int64: piece i is `ids[bounds[i] : bounds[i + 1]]`
    labels: np.ndarray | None = None  # like `ids`; IGNORE where a token is not trained
    bad: np.ndarray | None = None  # bool for each piece: its record is masked, and the piece empty
    per_token: Mapping[str, np.ndarray] = MappingProxyType({})  # values for `Documents.token_fields`
    per_piece: Mapping[str, np.ndarray] = MappingProxyType({})  # for the public `Documents.record_fields`
    excluded: np.ndarray | None = None  # the places of the pieces that the writer must blank


class InPlace(NamedTuple):
    """Pieces where they lie in memory. Nothing has checked that their values are token ids."""

    addresses: np.ndarray
    bounds: np.ndarray  # as if they were joined
    like: np.ndarray  # an array of their type
    memory: Any  # what keeps the addresses valid
    excluded: np.ndarray | None = None  # as in `Tokens`


class Documents(Collection):
    has_labels = False
    has_own_targets = False  # whether some labels are other tokens than their ids, as they are under a mask
    # Further fields, with a value for each token or for each record. Private ones serve only the packer.
    token_fields: tuple[str, ...] = ()
    record_fields: tuple[str, ...] = ()
    field_types: Mapping[str, np.dtype] = MappingProxyType({})  # of those that are not standard
    # The first and last token of every record, such as BERT's, if each piece of a cut record needs them too.
    end_tokens: tuple[int, int] | None = None
    # Whether `lengths` needs a pass over the data. If so, `read` does without the pieces' `firsts`.
    lengths_are_costly = False
    is_in_place = False  # whether the pieces are nothing but ids of one type, as `in_place` needs
    has_dropped_records = False  # by a filter. They have no tokens, and a selection leaves them out.
    has_excluded_records = False

    @property
    @abc.abstractmethod
    def lengths(self) -> LengthIndex: ...

    @abc.abstractmethod
    def read(self, pieces: Pieces) -> Tokens:
        """A piece is clipped at its record's end."""

    def record_values(self, name: str, records: np.ndarray) -> np.ndarray:
        """Those of one of `record_fields`."""
        return self.read(self.whole(records)).per_piece[name]

    def record_hashes(self, records: np.ndarray) -> np.ndarray:
        pieces = self.whole(records)
        tokens = self.read(pieces._replace(counts=np.minimum(pieces.counts, _HASHED_TOKENS)))
        ids = tokens.ids
        if "targets" in tokens.per_token:  # BERT's shards hold each text several times, under other masks.
            ids = np.where(tokens.per_token["loss_weights"] > 0, tokens.per_token["targets"], ids)
        hashes = [hash_of_ids(own) for own in np.split(ids, tokens.bounds[1:-1])]
        if self.has_images:
            pairs = zip(hashes, self.images(records), strict=True)
            hashes = [hash_with_numbers({"tokens": own, "images": images}) for own, images in pairs]
        return np.array(hashes, np.uint64)

    @property
    def has_pairs(self) -> bool:
        """Whether each record is a chosen side and then a rejected one."""
        return CHOSEN_LENGTH in self.record_fields

    @property
    def has_images(self) -> bool:
        """If so, they have the fields `IMAGE_COUNT` and `IMAGE_MARKS`."""
        return IMAGE_COUNT in self.record_fields

    def images(self, records: np.ndarray) -> list[list[Any]]:
        """Each record's, as they are stored."""
        raise TypeError(f"{type(self).__name__} have no images.")

    def in_place(self, pieces: Pieces) -> InPlace:
        """Spares the copy that `read` makes."""
        raise TypeError(f"{type(self).__name__} are not read in place.")

    def expect_blocks(self, records: int, blocks: int) -> None:
        """A hint that reads keep coming back to so many blocks of so many records, and then move on."""

    @property
    def kind(self) -> Hashable:
        """Documents of one kind, other than None, can be `joined`."""
        return None

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        """Their records one after another, so that one read serves them all."""
        raise TypeError(f"{cls.__name__} have no `kind`.")

    def are_dropped(self, records: range, lengths: np.ndarray) -> np.ndarray:
        """For each of these records, which have those lengths."""
        return np.zeros(len(records), bool)

    def unused_columns(self) -> list[str]:
        """Stored columns that have no part in the tokens, going by the first records."""
        return []

    def whole(self, records: np.ndarray) -> Pieces:
        """All the tokens of these records."""
        starts = np.zeros_like(records)
        if self.lengths_are_costly:
            return Pieces(records, starts, starts + 2**31, starts)
        firsts, lengths = self.lengths.find(records)
        return Pieces(records, starts, lengths, firsts)


def bases_of(several: Sequence[Documents]) -> np.ndarray:
    """The numbers that each one's first record and first token have once they are `joined`."""
    sizes = np.array([(len(one), one.lengths.token_count) for one in several])
    return sizes.cumsum(axis=0) - sizes
