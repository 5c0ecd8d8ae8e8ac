"""Refuses a source whose files belong to two splits, such as `train.jsonl` and `val.jsonl`.

A path is cut into words, at other characters than letters and at capitals. It *mentions* a split if one of
its words is a spelling of that split, perhaps decorated, as in `minival` or `testset`.
"""

import collections
import contextlib
import contextvars
import functools
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from jax_pretrain_data._src.core import checks

_SPELLINGS = {
    "train": "train|training",
    "validation": "validation|validate|valid|val|dev|development|trainval|traindev",
    "test": "test|tests|testing|tst|devtest|testdev",
    "evaluation": "evaluation|eval|evals",
    "holdout": "holdout|heldout",
}
_SPLIT_OF = {word: split for split, words in _SPELLINGS.items() for word in words.split("|")}
_SPLIT_OF_DECORATED = {
    before + word + after: split
    for word, split in _SPLIT_OF.items()
    for before in ("", "mini", "news")
    for after in ("", "set", "sets", "data", "dataset", "split", *("ab" if word.endswith("test") else ""))
}
_MENTION = re.compile("train|val|dev|te?st|h[eo]ld")  # in every spelling, and quick to look for
_LETTERS = re.compile(r"(?i)h[eo]ld[ _-]out|[a-z]+")
_CAMEL_CASE = re.compile(r"H[eo]ldOut|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ONE_DIGIT = str.maketrans("123456789", "0" * 9)

_chosen_columns: contextvars.ContextVar[Collection[str]] = contextvars.ContextVar("columns", default=())


@functools.lru_cache(1024)
def _words(text: str) -> list[str]:
    runs = [run if run.isalpha() else re.sub("[ _-]", "", run) for run in _LETTERS.findall(text)]
    by_run = ([run] if run.lower() in _SPLIT_OF_DECORATED else _CAMEL_CASE.findall(run) for run in runs)
    words = [word.lower() for words in by_run for word in words]
    # After another word it is a topic, as in `software_development`.
    return words[:1] + [word for word in words[1:] if word != "development"]


def split_named(name: str) -> str | None:
    """The split that a name stands for, if it says nothing else.

    >>> [split_named(name) for name in ("val2017", "Test set", "train_images", "bullet_train", "valley")]
    ['validation', 'test', 'train', None, None]
    """
    words = [word for word in _words(name) if word not in ("set", "data", "split", "images")]
    return _SPLIT_OF_DECORATED.get(words[0]) if len(words) == 1 else None


def mentions_a_split(name: str) -> bool:
    return any(map(_SPLIT_OF_DECORATED.get, _words(name)))


def splits_among(names: Collection[str]) -> dict[str, str]:
    """The split of each name that says nothing else, or differs only by its split from another of `names`.

    >>> splits_among(["seg_train", "seg_test", "val", "test_tube", "bullet_train"])
    {'seg_train': 'train', 'seg_test': 'test', 'val': 'validation'}
    """
    found, alike = {}, collections.defaultdict[tuple[str, ...], dict[str, str]](dict)
    for name in (name for name in names if _MENTION.search(name.lower())):
        if split := split_named(name):
            found[name] = split
        elif split := next(filter(None, map(_SPLIT_OF_DECORATED.get, words := _words(name))), None):
            alike[tuple(word for word in words if word not in _SPLIT_OF_DECORATED)][name] = split
    for group in alike.values():
        found |= group if len(set(group.values())) > 1 else {}
    return {name: found[name] for name in names if name in found}


def splits_of(paths: Sequence[str]) -> list[frozenset[str]]:
    """The splits that each path mentions. `wikitest` mentions one only where there is a `wikitrain` too.

    >>> list(map(sorted, splits_of(["wikitrain.txt", "wikitest.txt", "contest.txt", "a/myDevSet"])))
    [['train'], ['test'], [], ['validation']]
    """
    # Most paths mention none, or differ only in their numbers.
    shapes = [path.translate(_ONE_DIGIT) if _MENTION.search(path.lower()) else "" for path in paths]
    chosen = tuple(f"{column}=" for column in _chosen_columns.get())

    def counts(part: str) -> bool:
        return bool(_MENTION.search(part.lower())) and not part.startswith(chosen)

    words_of = {
        shape: [word for part in shape.split("/") if counts(part) for word in _words(part)]
        for shape in set(shapes)
    }
    split_of = {word: _SPLIT_OF_DECORATED.get(word) for word in set().union(*words_of.values())}
    for word in [word for word in split_of if "train" in word and word != "train"]:
        for spelling, split in _SPLIT_OF.items():
            if split != "train" and (sibling := word.replace("train", spelling)) in split_of:
                split_of |= {word: "train", sibling: split}
    splits = {shape: frozenset(filter(None, map(split_of.get, words))) for shape, words in words_of.items()}
    return [splits[shape] for shape in shapes]


def below_shared_folder(paths: Sequence[str]) -> list[str]:
    start = posixpath.commonprefix(list(paths)).rfind("/") + 1
    return [path[start:] for path in paths]


def report_two_splits(held_out: str, other: str) -> None:
    checks.report(
        "held_out_files",
        f"path: by its name, {held_out} belongs to another split than {other}, so reading both would mix "
        "training and held-out data. Select one split with a folder or a glob.",
    )


def check_splits(paths: Sequence[str]) -> None:
    """Reports `held_out_files` if the paths, below the folder that they share, mention different splits.

    `find_files` does this itself. A format calls it for the files that an index names.
    """
    if len(paths) < 2:
        return
    below = below_shared_folder(paths)
    shared_name = posixpath.basename(paths[0].removesuffix(below[0]).rstrip("/"))
    inherited = frozenset(filter(None, [split_named(shared_name)]))
    examples: dict[frozenset[str], str] = {}
    for splits, path in zip(splits_of(below), paths, strict=True):
        examples.setdefault(splits or inherited, path)
    least, *others = sorted(examples, key=lambda splits: len(splits - {"train"}))
    if others and others[-1] - {"train"}:
        report_two_splits(examples[others[-1]], examples[least])


def check_items(paths_by_item: Mapping[str, Sequence[str]]) -> None:
    """`check_splits` for each item of `path`, and between items. A split that an item spells out is meant."""
    for paths in paths_by_item.values():
        check_splits(paths)
    firsts = [paths[0] for paths in paths_by_item.values()]
    found, spelt = (splits_of(below_shared_folder(paths)) for paths in (firsts, list(paths_by_item)))
    for path, splits, meant in zip(firsts, found, spelt, strict=True):
        if splits - meant - {"train"}:
            if others := [other for other, its in zip(firsts, found, strict=True) if its != splits]:
                report_two_splits(path, others[0])
            return


@contextlib.contextmanager
def chosen_by(columns: Collection[str]) -> Iterator[None]:
    """Within the block, a folder such as `split=test` mentions no split if `where` chooses by that column."""
    reset = _chosen_columns.set(columns)
    try:
        yield
    finally:
        _chosen_columns.reset(reset)
