"""Documents: records as sequences of tokens, which is what gets packed.

A plan needs only their `lengths`. A batch then reads *pieces*, which are runs of one document's tokens.
"""

import abc
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from jax_pretrain_data._src.core.spec import CHOSEN_LENGTH, IMAGE_COUNT, IMAGES
from jax_pretrain_data._src.corpus.content_hash import hash_of_ids, hash_with_numbers
from jax_pretrain_data._src.corpus.length_index import LengthIndex, Pieces
from jax_pretrain_data._src.corpus.records import Collection

RECORDS = "records"  # The name under which `attached` gives whole records.
_HASHED_TOKENS = 1 << 16  # A record may have 2^30, and these tell it from the others.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DocumentSpec:
    """What a source's documents hold besides token ids, and how they can be read.

    Attributes:
        has_labels: Whether each token has a label, which says whether it is trained.
        has_own_targets: Whether some labels differ from their tokens, as they do under a stored mask.
        token_fields: The types of further fields with a value for each token. Private ones reach no row.
        record_fields: The same for fields with a value for each record.
        end_tokens: Every record's first and last token, if each piece of a cut record needs them too.
        has_excluded_records: Whether a read may report pieces as `excluded`.
        has_records: Whether `attached` can give the stored records.
        lengths_are_costly: Whether `lengths` needs a pass over the data. If so, `read` needs no `firsts`.
        is_in_place: Whether documents are nothing but ids of one type, so that `in_place` can serve them.
    """

    has_labels: bool = False
    has_own_targets: bool = False
    token_fields: Mapping[str, np.dtype] = dataclasses.field(default_factory=dict)
    record_fields: Mapping[str, np.dtype] = dataclasses.field(default_factory=dict)
    end_tokens: tuple[int, int] | None = None
    has_excluded_records: bool = False
    has_records: bool = False
    lengths_are_costly: bool = False
    is_in_place: bool = False

    @property
    def has_pairs(self) -> bool:
        """Whether each record is a preference pair: a chosen side and then a rejected one."""
        return CHOSEN_LENGTH in self.record_fields

    @property
    def attachments(self) -> tuple[str, ...]:
        """The names of what belongs to a record's content but is not in its tokens, for `attached`."""
        return (IMAGES,) if IMAGE_COUNT in self.record_fields else ()


class Tokens(NamedTuple):
    """The tokens of some pieces of documents, concatenated."""

    ids: np.ndarray  # any integer type, with values that fit int32
    bounds: np.ndarray  # int64: piece i is `ids[bounds[i] : bounds[i + 1]]`
    labels: np.ndarray | None = None  # like `ids`; IGNORE where a token is not trained
    bad: np.ndarray | None = None  # bool for each piece: its record is masked, and the piece empty
    per_token: Mapping[str, np.ndarray] = MappingProxyType({})  # the values of `token_fields`
    per_piece: Mapping[str, np.ndarray] = MappingProxyType({})  # the values of the public `record_fields`
    excluded: np.ndarray | None = None  # the indices of the pieces that the writer must blank


class InPlace(NamedTuple):
    """Pieces as they were read, in any order. Nothing has checked that their values are token ids."""

    ids: np.ndarray
    starts: np.ndarray  # where each piece begins in `ids`
    bounds: np.ndarray  # as if they were concatenated
    excluded: np.ndarray | None = None  # as in `Tokens`


class Documents(Collection):
    """A source's documents. A subclass gives `spec`, `lengths` and `read`, and what its spec promises."""

    spec: DocumentSpec

    @property
    @abc.abstractmethod
    def lengths(self) -> LengthIndex: ...

    @abc.abstractmethod
    def read(self, pieces: Pieces) -> Tokens:
        """The tokens of these pieces. A piece is clipped at its record's end."""

    def in_place(self, pieces: Pieces) -> InPlace:
        """These pieces, without the copy that `read` makes to concatenate them."""
        raise NotImplementedError

    def stored_pieces(self, pieces: Pieces) -> Pieces:
        """The same pieces, numbered as in `stored`."""
        return pieces

    def record_values(self, name: str, records: np.ndarray) -> np.ndarray:
        """The values of a per-record field for these records."""
        return self.read(self.whole(records)).per_piece[name]

    def attached(self, name: str, records: np.ndarray) -> list[Any]:
        """What each of these records has of one attachment, as it is stored."""
        raise NotImplementedError

    def whole(self, records: np.ndarray) -> Pieces:
        """The pieces that hold all the tokens of these records."""
        starts = np.zeros_like(records)
        if self.spec.lengths_are_costly:
            return Pieces(records, starts, starts + 2**31, starts)
        firsts, lengths = self.lengths.find(records)
        return Pieces(records, starts, lengths, firsts)

    def record_hashes(self, records: np.ndarray) -> np.ndarray:
        pieces = self.whole(records)
        tokens = self.read(pieces._replace(counts=np.minimum(pieces.counts, _HASHED_TOKENS)))
        ids = tokens.ids
        if "targets" in tokens.per_token:  # BERT's shards hold each text several times, under other masks.
            ids = np.where(tokens.per_token["loss_weights"] > 0, tokens.per_token["targets"], ids)
        hashes = [hash_of_ids(own) for own in np.split(ids, tokens.bounds[1:-1])]
        for name in self.spec.attachments:
            pairs = zip(hashes, self.attached(name, records), strict=True)
            hashes = [hash_with_numbers({"tokens": own, name: value}) for own, value in pairs]
        return np.array(hashes, np.uint64)

    def unused_columns(self) -> list[str]:
        """Stored columns that have no part in the tokens, going by the first records."""
        return []

    @property
    def join_key(self) -> Hashable:
        """Sources whose keys are equal, and not None, can be `joined`."""
        return None

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        """The documents of several sources one after another, so that one read serves them all."""
        raise NotImplementedError


def bases_of(several: Sequence[Documents]) -> np.ndarray:
    """The numbers that each source's first record and first token have once they are `joined`."""
    sizes = np.array([(len(documents), documents.lengths.token_count) for documents in several])
    return sizes.cumsum(axis=0) - sizes
