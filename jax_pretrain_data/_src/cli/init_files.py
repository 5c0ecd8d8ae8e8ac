"""For `init`: which format a path holds, and which of its files are for training.

Only names are looked at, and in a huge folder only some of them. The loader checks all files when it opens
the source, so a held-out file that is missed here is refused there.
"""

import collections
import contextlib
import dataclasses
import fnmatch
import glob
import os
import re
from collections.abc import Callable, Collection, Sequence

from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.derived import export_schema
from jax_pretrain_data._src.storage import file_kinds, splits
from jax_pretrain_data._src.storage.decoding import CODEC_SUFFIXES, open_text
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import TEXT_FORMATS, format_by_name, may_be_data
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.overlap import Item
from jax_pretrain_data._src.storage.paths import expand_list, natural_order
from jax_pretrain_data._src.storage.remote.bucket import bucket_of
from jax_pretrain_data._src.storage.remote.hub import repository_of
from jax_pretrain_data._src.storage.search import has_wildcard, split_pattern
from jax_pretrain_data._src.storage.writing import CONFIG
from jax_pretrain_data._src.text.tokenizers import files as tokenizer_files

_MOST_ALIKE = 64  # of the folders at one depth, or of the files in one folder
_MOST_LISTED, _MOST_GLOBS = 3, 16  # in `path`
_TOKENIZERS = (tokenizer_files.DEFINITION, "tokenizer.model")
_OF_TOKENIZERS = (
    tokenizer_files.SPECIAL_TOKENS,
    tokenizer_files.ADDED_TOKENS,
    tokenizer_files.PROCESSOR_TEMPLATE,
)
_IMAGE_IN_BASE64 = re.compile(r'[^\t\n]*\t"?(/9j/|iVBORw|R0lGOD|UklGR)')


@dataclasses.dataclass
class Found:
    """One source's files."""

    format: str
    root: str  # the folder that was named, or else the one that holds what was
    path: list[str]  # the value of that key
    examples: list[str]  # the paths of some files that it stands for
    seen: list[str]  # the paths of all files that were seen, whatever they hold
    is_complete: bool  # whether those are all
    notes: list[str]


def find_source(files: FileSystem, given: Sequence[str]) -> Found:
    """The source that is one folder or glob, or some files."""
    text, is_complete, folder = given[0], True, None
    if files.file(text) or (not _is_top(text.rstrip("/")) and files.file(f"{text}.idx")):  # a prefix
        listed = [line for path in given for line in expand_list(files, path)] or [text]
        seen = [path if files.file(path) else f"{path}.idx" for path in spread(listed, _MOST_ALIKE)]
        by_name = file_kinds.main_format(list(map(format_by_name, seen)))
        return Found(
            _exact_format(files, by_name, seen), os.path.dirname(text), list(given), seen, seen, True, []
        )
    if any(files.names(text)):
        folder = text.rstrip("/") or "/"
        root, (seen, is_complete) = os.path.join(folder, ""), _walk(files, folder)
    else:
        root = split_pattern(text)[0]
        seen = sorted((file.path for file in files.glob(text)), key=natural_order)
    if not seen and ".." in text and format_by_name(text) == "webdataset":  # It expands a range itself.
        return Found("webdataset", os.path.dirname(text), [text], [], [], True, [])
    if not seen:
        raise ConfigError("it is no file, and holds or matches none. Check the spelling.")
    _refuse_an_export(files, seen)
    below = {path: path.removeprefix(root) for path in seen}
    # The loader passes over the first kind of file, and refuses the second.
    marks = file_kinds.LEFTOVER, file_kinds.UNFINISHED
    kept = [path for path in seen if not any(mark.search(f"/{below[path]}") for mark in marks)]
    if folder and {"dataset_info.json", "features.json"} <= set(map(os.path.basename, seen)):
        return Found("tfds", root, [folder], [folder], seen, True, ["Only the split `train` is read."])

    by_name, data = _data_among(kept or seen, is_folder=bool(folder))
    is_held_out = _held_out([below[path] for path in data], is_images=by_name == "image_folder")
    held_out = [path for path in data if is_held_out(below[path])]
    wanted = [path for path in data if not is_held_out(below[path])]
    if not wanted and folder:
        raise ConfigError(
            f"by their names, all its files are held out from training ({_few(held_out)}). To read some all "
            "the same, name them, or the folder that holds them."
        )
    if not wanted:  # The glob asks for them.
        wanted, held_out = held_out, []
    format = _exact_format(files, by_name, wanted)
    notes = [f"Left out, as held out by name: {_few(held_out)}."] if held_out else []
    if format == "image_folder":
        return Found(
            format, root, _image_roots(wanted, held_out, kept, root), wanted, kept, is_complete, notes
        )
    # Beside binary shards lie their side files, which the format itself sorts out.
    taken, is_text = set(data), by_name is None or by_name in TEXT_FORMATS
    others = [
        path
        for path in kept
        if path not in taken
        and is_text
        and (format_by_name(path) == by_name or may_be_data(os.path.basename(path), by_name))
    ]
    notes += [f"Left out, as not of this format by name: {_few(others)}."] if others else []
    unwanted = held_out + others
    if not folder:
        path = wanted if unwanted else [text]
    elif by_name and not unwanted:
        path = [folder]
    else:
        path = _selecting(wanted, unwanted, by_name, is_complete)
        notes += (
            [] if is_complete else ["Only some files were looked at. Check that `path` has all you want."]
        )
    if format == "mds":  # Its shards are named by their index.
        path = list(dict.fromkeys(re.sub(r"[^/]*\.mds[^/]*$", "index.json", item) for item in path))
    return Found(format, root, path, wanted, seen, is_complete, notes)


def find_tokenizer(files: FileSystem, found: Found) -> str | None:
    """A tokenizer among a source's files, in the folder above them, or in a folder `tokenizer` of either."""
    root = found.root.rstrip("/")
    around = [root] if _is_top(root) else [root, os.path.dirname(root)]
    folders = [os.path.join(folder, inner, "") for folder in around for inner in ("", "tokenizer")]
    for name in _TOKENIZERS:
        among = [path for path in found.seen if os.path.basename(path) == name]
        for path in (*among, *(folder + name for folder in folders)):
            with contextlib.suppress(PermissionError):  # A grant may cover the data and nothing around it.
                if files.file(path):
                    return path
    return None


def _is_top(path: str) -> bool:
    """Whether a path is a whole bucket or repository, so that anything beside it is somebody else's."""
    return "://" in path and path == (repository_of(path) or bucket_of(path))


def is_about_data(path: str) -> bool:
    """Whether a file's name is that of a note, a description, code or a part of a tokenizer."""
    name = os.path.basename(path)
    if file_kinds.LEFTOVER.search(f"/{name}") or file_kinds.DESCRIPTION.search(name):
        return True
    return name.startswith(("metadata.", *_OF_TOKENIZERS)) or not (
        format_by_name(name) or may_be_data(name, None)
    )


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most so many of the items, from the first to the last.

    >>> spread("abcdefg", 3)
    ['a', 'd', 'g']
    """
    return (
        list(items)
        if len(items) <= most
        else [items[i * (len(items) - 1) // (most - 1)] for i in range(most)]
    )


def _few(paths: Sequence[str]) -> str:
    return ", ".join(paths[:_MOST_LISTED]) + (" and more" if paths[_MOST_LISTED:] else "")


def _walk(files: FileSystem, folder: str) -> tuple[list[str], bool]:
    """Files of every kind and split below a folder, and whether they are all."""
    is_complete = True

    def some(names: list[str]) -> list[str]:
        nonlocal is_complete
        alike = collections.defaultdict(list)
        for name, mentioned in zip(names, splits.splits_of(names), strict=True):
            alike[mentioned, format_by_name(name)].append(name)
        chosen = [name for group in alike.values() for name in spread(sorted(group), _MOST_ALIKE)]
        is_complete &= len(chosen) == len(names)
        return chosen

    seen, level = [], [""]
    while level:
        listings = files.map(lambda inner: files.names(os.path.join(folder, inner)), level)
        pairs = list(zip(level, listings, strict=True))
        seen += [os.path.join(folder, inner, name) for inner, (names, _) in pairs for name in some(names)]
        level = some([os.path.join(inner, name) for inner, (_, names) in pairs for name in names])
    return sorted(seen, key=natural_order), is_complete


def _refuse_an_export(files: FileSystem, seen: Sequence[str]) -> None:
    for path in (path for path in seen if os.path.basename(path) == export_schema.NAME):
        if files.file(config := os.path.join(os.path.dirname(os.path.dirname(path)), CONFIG)):
            raise ConfigError(f"it is from `prepare --export`, and has a config already. Use {config}.")


def _data_among(paths: Sequence[str], *, is_folder: bool) -> tuple[str | None, list[str]]:
    """The format that the names call for, if any, and its files."""
    by_format = collections.defaultdict(list)
    for path in paths:
        # A glob takes any extension.
        if not is_about_data(path) or not (is_folder or format_by_name(path)):
            by_format[format_by_name(path)].append(path)
    unnamed, images = by_format.pop(None, []), by_format.pop("image_folder", [])
    # Images are the data unless there are records that may name them. A text file is an image's caption.
    if images and by_format.keys() <= {"text"} and 2 * len(images) >= len(by_format.get("text", ())):
        return "image_folder", images
    if not by_format:
        if not unnamed:
            raise ConfigError(
                f"no file in it is data by its name ({_few(paths)}). Name the files to read, or a glob."
            )
        return None, unnamed
    if "megatron" in by_format:
        by_format.pop("tokens", None)
    examples = [os.path.basename(own[0]) for own in by_format.values()]
    # Token ids lie beside what they were made from, and binary shards beside lists and tables about them.
    binary = [
        format
        for format in by_format.keys() - TEXT_FORMATS
        if all(format_by_name(name) == format or not may_be_data(name, format) for name in examples)
    ]
    if main := file_kinds.main_format(by_format) or file_kinds.main_format(binary):
        return main, by_format[main]
    raise ConfigError(
        "it holds files of several formats, but a source has one. Give each that you want as a PATH of its "
        "own, which may be a glob in quotes:",
        *(f"  {format}: {_few(own)}" for format, own in by_format.items()),
    )


def _exact_format(files: FileSystem, by_name: str | None, paths: Sequence[str]) -> str:
    """The format of files whose names leave it open."""
    if by_name == "tokens" and files.file(f"{os.path.splitext(paths[0])[0]}.idx"):
        return "megatron"
    if by_name not in (None, "csv"):
        return by_name
    opened = [file for path in spread(paths, 2) if (file := files.file(path))]
    if by_name:
        return "image_text_tsv" if any(_IMAGE_IN_BASE64.match(head_of(file)) for file in opened) else by_name
    if not opened:
        raise ConfigError(f"there is no file {quoted(paths[0])}. Check the spelling.")
    if format := file_kinds.format_by_content(opened[0]):
        return format
    return "json" if re.match(r'\s*(\[\s*)?\{\s*"', head_of(opened[0])) else "text"


def head_of(file: File, characters: int = 1 << 16) -> str:
    """The start of a text file. For another kind of file, the error says what it is."""
    with open_text(file) as text:
        return text.stream.read(characters)


def _held_out(paths: Sequence[str], *, is_images: bool) -> Callable[[str], bool]:
    """Tells which of these paths name a split other than training, by the rule that their format has."""
    if is_images:  # `test_tube` is a class.
        named = splits.splits_among({name for path in paths for name in path.split("/")[:-1]})
        return lambda path: any(named.get(name, "train") != "train" for name in path.split("/")[:-1])
    mentioned = dict(zip(paths, splits.splits_of(paths), strict=True))
    return lambda path: bool(mentioned[path] - {"train"})


def _shared_folder(paths: Sequence[str]) -> str:
    """It ends in a slash, unless it is empty."""
    return paths[0].removesuffix(splits.below_shared_folder(paths)[0])


def _image_roots(wanted: list[str], held_out: list[str], seen: list[str], root: str) -> list[str]:
    """The folders that hold the training images, and any metadata file."""
    if not held_out:
        about = [path for path in seen if os.path.basename(path).startswith("metadata.")]
        return [_shared_folder(wanted + about).rstrip("/") or "."]
    # Each is the outermost folder with no held-out image.
    mixed = {path[: end.start()] for path in held_out for end in re.finditer("/", path)}
    ends = ((path[: end.start()] for end in re.compile("/").finditer(path, len(root))) for path in wanted)
    roots = (next((folder for folder in folders if folder not in mixed), None) for folders in ends)
    return list(dict.fromkeys(filter(None, roots))) or [root]


def _selecting(wanted: list[str], unwanted: list[str], by_name: str | None, is_complete: bool) -> list[str]:
    """The broadest items for `path` that stand for each wanted file once, and for no unwanted one.

    >>> _selecting(["d/en/train-1.json", "d/de/train-1.json"], ["d/en/test-1.json"], "json", False)
    ['d/*/train*.json']
    """
    shared = _shared_folder(wanted)
    if by_name and not any(path.startswith(shared) for path in unwanted):
        return [shared.rstrip("/")]
    if is_complete and len(wanted) <= _MOST_LISTED:
        return wanted
    below = {path: path[len(shared) :].split("/") for path in wanted + unwanted if path.startswith(shared)}

    def matches(path: str, patterns: Collection[tuple[str, ...]]) -> int:
        parts = below.get(path, [])
        return sum(len(parts) == len(own) and all(map(fnmatch.fnmatchcase, parts, own)) for own in patterns)

    for widen in (_any_of_its_split, _any_number):
        patterns = dict.fromkeys(widen(below[path]) for path in wanted)
        if (
            len(patterns) <= _MOST_GLOBS
            and all(matches(path, patterns) == 1 for path in wanted)
            and not any(matches(path, patterns) for path in unwanted)
        ):
            globs = ["/".join(parts) for parts in patterns]
            return [(glob.escape(shared) if has_wildcard(one) else shared) + one for one in globs]
    if not is_complete:
        raise ConfigError(f"no simple glob leaves out {_few(unwanted)}. Name the files to read with globs.")
    return wanted


def _any_of_its_split(parts: Sequence[str]) -> tuple[str, ...]:
    """A glob that keeps only a path's extension and where it says `train`.

    >>> _any_of_its_split(["en", "c4-train.00001.json.gz"])
    ('*', '*train*.json.gz')
    """
    stem, suffix = os.path.splitext(parts[-1])
    if suffix.lower() in CODEC_SUFFIXES:
        suffix = os.path.splitext(stem)[1] + suffix
    words = [re.search("(?i)train", part) for part in (*parts[:-1], parts[-1].removesuffix(suffix))]
    *folders, name = (f"{'*' * bool(word.start())}{word[0]}*" if word else "*" for word in words)
    return *folders, name + re.sub("[0-9]{2,}", "*", glob.escape(suffix))


def _any_number(parts: Sequence[str]) -> tuple[str, ...]:
    return tuple(re.sub("[0-9]+", "*", glob.escape(part)) for part in parts)
