"""What a source needs to know of its run."""

import dataclasses
from typing import Any, Literal, Self

import numpy as np

from jax_pretrain_data._src.core.checks import Check, Checks
from jax_pretrain_data._src.core.random import make_key
from jax_pretrain_data._src.core.spec import Objective
from jax_pretrain_data._src.corpus.bad_records import BadRecords
from jax_pretrain_data._src.corpus.exclude import ExcludeLists
from jax_pretrain_data._src.derived import Cache
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.options import AS_USUAL, ContentOptions, Tokenizer
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer

# These words go into random keys, so they decide the order for a seed and can never change.
Purpose = Literal["order", "blocks", "windows", "rotation", "partners", "rows", "records"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """The run's settings as one source sees them. The defaults serve a source that is used on its own."""

    name: str = "source"
    seed: int = 0
    shuffle: bool = False
    encoder: Encoder | None = None
    vocab_size: int | None = None  # the run's key, as it was given
    holdout: float | None = None  # the source's, or else the run's
    shrink_to: float | None = None  # the share of the source that the run keeps, if it is below 1
    scans_records: bool = False  # whether `holdout` or `where` goes through all the source's records
    is_validation: bool = False  # whether to give the held-out records in place of the others
    reading: ContentOptions = AS_USUAL
    image_root: str = ""  # the source's key, if it is set
    cache: Cache = dataclasses.field(default_factory=lambda: Cache(FileSystem()))
    bad_records: BadRecords = dataclasses.field(default_factory=BadRecords)
    exclude_lists: ExcludeLists = dataclasses.field(default_factory=ExcludeLists)
    # Each source's classes, by label field and source, so that the sources of a run can compare them.
    classes: dict[tuple[str, str], Any] = dataclasses.field(default_factory=dict)
    place: Any = None  # JSON values that say where the source's files are
    in_loader: bool = False
    objective: Objective | None = None  # what the run's transforms make targets for
    raw_columns: frozenset[str] = frozenset()  # those that transforms want as they are stored
    segment_columns: frozenset[str] = frozenset()  # those of them that packed rows carry for each segment
    shows_numbers: bool = True  # whether columns of numbers become fields
    shows_all_columns: bool = True  # whether a user's code sees them. If not, only numbers and those count.
    all_columns_raw: bool = False  # whether a plain Grain transform comes first, and so sees whole records

    @property
    def files(self) -> FileSystem:
        return self.cache.files

    @property
    def checks(self) -> Checks:
        return self.cache.checks

    def with_tokenizer(self, tokenizer: Tokenizer | None) -> Self:
        if tokenizer is None:
            return self
        encoder = load_tokenizer(tokenizer, self.files, for_images=bool(self.reading.image_tokens))
        by_keys: list[Check] = [] if tokenizer.parse_special_tokens is None else ["templated_text"]
        cache = self.cache.with_checks(dataclasses.replace(self.checks, by_keys=by_keys))
        return dataclasses.replace(self, encoder=encoder, cache=cache)

    def key(self, purpose: Purpose) -> np.uint64:
        """This source's random key for one purpose."""
        return make_key(self.seed, self.name, purpose)
