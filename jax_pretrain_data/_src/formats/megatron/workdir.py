"""A Retro work directory: where its parts are, and whether they were made for a given blend.

Neighbours are stored by chunk number alone, so those of any other blend would read without complaint.
"""

import itertools
import json
import operator
import os
from typing import Any

from jax_pretrain_data._src.core.errors import ConfigError, DataError, quoted
from jax_pretrain_data._src.formats.megatron import sizes
from jax_pretrain_data._src.formats.megatron.blend import MegatronBlend
from jax_pretrain_data._src.formats.megatron.corpus import Corpus, prefix_of
from jax_pretrain_data._src.storage.contents.decoding import open_text
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem

_CORPORA = "db/indexed_dataset_infos.json"
_MAX_CHARACTERS = 64 << 20


class Workdir:
    """Opening one checks the settings that it records against the blend's."""

    def __init__(self, files: FileSystem, path: str, blend: MegatronBlend, chunk_length: int) -> None:
        self._files, self._blend = files, blend
        self.path = os.path.expanduser(path)
        if not (listing := self.file(_CORPORA)):
            raise ConfigError(
                f"workdir: {self.path} has no {_CORPORA}. Name the folder in which Retro built its database."
            )
        self._listing, self._corpora = listing.path, _read_json(listing, list)
        if not all(isinstance(one, dict) and isinstance(one.get("prefix"), str) for one in self._corpora):
            raise _damaged(listing.path, "an entry has no prefix")
        config = self.file("config.json")
        self.is_late = config is not None
        if self.is_late == (blend.version == "2023-02"):
            raise ConfigError(
                f"samples.version: it is {blend.version!r}, but {self.path} has {'a' if config else 'no'} "
                "config.json, which Retro has written since March 2024. Use '2023-02' for a work directory "
                "of February 2023, and else the version of the megatron-core that made it."
            )
        saved = config or self.file("args.json")
        self._saved_path = (saved or listing).path
        self._saved: dict[str, Any] = _read_json(saved, dict) if saved else {}
        self._check_order()
        self._check_settings(chunk_length)

    def file(self, relative: str) -> File | None:
        return self._files.file(os.path.join(self.path, relative))

    @property
    def neighbor_dir(self) -> str:
        blend = self._blend
        if not self.is_late:
            name = f"{blend.part}_indexmap_{blend._requested_sizes[0]}ns_{blend.length}sl_{blend.seed}s"
            return os.path.join(self.path, "pretraining", name)
        names = self._saved.get("retro_neighbor_dirs")
        if not isinstance(names, dict) or not isinstance(names.get(blend.part), str | None):
            raise _damaged(self._saved_path, "it does not name the folders in retro_neighbor_dirs")
        if not names.get(blend.part):
            raise ConfigError(
                f"samples.part: {self._saved_path} names no folder of neighbours for {blend.part}. "
                "Choose a part that Retro's preprocessing covered."
            )
        return os.path.join(self.path, "query", names[blend.part])

    def check_corpora(self, corpora: list[Corpus]) -> None:
        for listed, corpus in zip(self._corpora, corpora, strict=True):
            if listed.get("n_docs", corpus.document_count) != corpus.document_count:
                raise ConfigError(
                    f"samples.data_path: {corpus.file.path} has {corpus.document_count:,} documents, but the "
                    f"database was built from {quoted(listed['prefix'])} with {quoted(listed['n_docs'])}. "
                    f"List the corpora of {self._listing}, in its order."
                )

    def _check_order(self) -> None:
        ours = [_components(prefix) for prefix in self._blend._corpora.prefixes]
        listed = [_components(corpus["prefix"]) for corpus in self._corpora]
        # Corpora may have moved, so only a name has to agree. Folders count if they suggest another order.
        names, listed_names = ([path[0] for path in paths] for paths in (ours, listed))
        if sorted(names) != sorted(listed_names):
            problem = "other corpora"
        elif names != listed_names or any(
            _shared(path, listed[number]) < max(_shared(path, other) for other in listed)
            for number, path in enumerate(ours)
        ):
            problem = "these corpora in another order"
        else:
            return
        raise ConfigError(
            f"samples.data_path: the database was built from {problem}: {self._listing} lists "
            f"{quoted([corpus['prefix'] for corpus in self._corpora])}. List the same, in that order."
        )

    def _setting(self, name: str) -> Any:
        """In February 2023, some were Megatron's general arguments, which had no prefix."""
        return self._saved.get(f"retro_gpt_{name}", None if self.is_late else self._saved.get(name))

    def _check_settings(self, chunk_length: int) -> None:
        blend = self._blend
        settings: list[tuple[str, Any, Any]] = [
            ("samples.seed", blend.seed, self._setting("seed")),
            ("samples.length", blend.length, self._setting("seq_length")),
            ("chunk_length", chunk_length, self._setting("chunk_length")),
        ]
        if blend.part == "train":
            settings.append(("samples.samples", blend.samples, self._setting("train_samples")))
        split, data_path = self._setting("split"), self._setting("data_path")
        if not isinstance(data_path, list):
            data_path = [item for one in self._corpora for item in (one.get("ratio", 1), one["prefix"])]
        try:
            shares = blend._shares if split is None else sizes.parse_split(str(split), blend.version)
            weights = sizes.parse_data_path(data_path).weights
        except ConfigError as error:
            raise _damaged(self._saved_path, str(error).partition(", but")[0]) from None
        if shares != blend._shares:
            settings.append(("samples.split", blend.split, split))
        own = blend._corpora.weights
        if len(self._corpora) > 1 and _shares(own, blend.version) != _shares(weights, blend.version):
            settings.append(("samples.data_path", own or "unweighted", weights or "unweighted"))
        for key, ours, theirs in settings:
            if theirs not in (None, ours):
                raise ConfigError(
                    f"{key}: got {quoted(ours)}, but the neighbours are for {quoted(theirs)}, as "
                    f"{self._saved_path} records. Use that, or search for neighbours again."
                )


def _shares(weights: list[float] | None, version: sizes.Version) -> list[float] | None:
    return weights and sizes.normalized(weights, version)


def _components(prefix: str) -> list[str]:
    """From the name up."""
    return os.path.normpath(prefix_of(prefix.strip())).split("/")[::-1]


def _shared(one: list[str], other: list[str]) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))


def _read_json(file: File, kind: type) -> Any:
    with open_text(file) as text:
        content = text.stream.read(_MAX_CHARACTERS)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _damaged(file.path, f"it is not valid JSON ({error})") from None
    if not isinstance(value, kind):
        raise _damaged(
            file.path, f"it holds {quoted(value)}, not a JSON {'list' if kind is list else 'object'}"
        )
    return value


def _damaged(path: str, reason: str) -> DataError:
    return DataError(f"{path}: {reason}. Restore the file that Retro's preprocessing wrote.")
