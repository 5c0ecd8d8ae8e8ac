"""`format: image_folder`: image files, labelled by their folders or described by files beside them.

The folders are listed by names alone, and each one directly in a root becomes a shard. An image's caption is
in a `.txt` file of its name, or its columns are in one of Hugging Face's metadata files. Much of this module
makes sure that folders' names are taken for labels only if nothing contradicts that.
"""

import collections
import contextlib
import dataclasses
import json
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import suggest
from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.arrow.source import Arrow
from jax_pretrain_data._src.formats.csv import Csv
from jax_pretrain_data._src.formats.json import Json
from jax_pretrain_data._src.storage.decoding import is_valid
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.storage.file_kinds import refuse_pointer
from jax_pretrain_data._src.storage.splits import (
    mentions_a_split,
    report_two_splits,
    split_named,
    splits_among,
)
from jax_pretrain_data._src.text.columns import Record

_LONGEST_CAPTION = 1 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageFolder(ext.Format):
    """Images in a folder per class, or with `.txt` captions or a metadata file.

    Records have `image`, `text` (the caption or class name), and `label` if there are classes.

    Attributes:
        path: A folder, or a list of folders.
        classes: The folders' names in label order; by default sorted. `[]` gives no labels.
    """

    classes: tuple[str | int, ...] | None = None

    def _validate(self) -> None:
        super()._validate()
        if self.classes:
            object.__setattr__(self, "classes", tuple(map(str, self.classes)))
            name, count = collections.Counter(self.classes).most_common(1)[0]
            if count > 1:
                raise ext.ConfigError(f"classes: it lists {ext.quoted(name)} twice. Give each one label.")

    def shards(self, files: ext.FileSystem) -> Sequence[ext.Shard]:
        roots = [_root(path) for path in (self.path if isinstance(self.path, tuple) else [self.path])]
        if not roots or len(set(roots)) < len(roots):
            raise ext.ConfigError("path: it must name at least one folder, and none twice.")
        names, folders = list(map(str, self.classes or ())), []
        for root in roots:
            folders += (own := _list_root(files, root))
            _check_held_out(own, set(names))
        _check_unread(files, folders)
        metadata = _read_metadata(files, folders, self.columns)
        with_captions = (folder.path(paths[0]) for folder in folders for paths in folder.images if paths[1:])
        captioned = next(with_captions, None)
        if self.classes is not None:
            _check_given_classes(names, folders)
        elif not metadata:
            names = _find_classes(files, folders, has_captions=bool(captioned))
        filled = [folder for folder in folders if folder.images]
        if names and (top := next((folder for folder in filled if not folder.name), None)):
            ext.report(
                "unread_files",
                f"path: {top.path(top.images[0][0])} is in no class's folder, so it would be left out. "
                "Move it into one or away, or set `classes: []` for no labels.",
            )
        are_sorted = names == sorted({folder.name for folder in folders} - {""})
        labels = {name: label for label, name in enumerate(names)}
        about = _Annotations(labels, self.classes is not None, are_sorted, metadata, captioned)
        return [_Images(files, folder, about) for folder in filled if folder.name or not names]

    def _shards(self, context: Any) -> Sequence[ext.Shard]:
        """All sources of a run write the one field `label`, so their classes must agree."""
        shards = super()._shards(context)
        if not isinstance(first := getattr(shards[0], "original", shards[0]), _Images):
            return shards
        ours = context.classes["label", context.name] = first.about._replace(metadata={})
        for (field, source), theirs in list(context.classes.items()):
            if field == "label" and not (ours.are_classes_given and theirs.are_classes_given):
                for label, (name, other) in enumerate(zip(ours.labels, theirs.labels, strict=False)):
                    if name != other:
                        problem = f"label {label} is {ext.quoted(name)} here, but {ext.quoted(other)}"
                        raise _no_labels(f"{problem} in source {source!r}", theirs.labels | ours.labels)
        return shards

    def _options_in_state(self, rows: Any) -> dict[str, Any]:
        """`classes` that only spell out the sorted folders change no row, so a run may add them on resume."""
        options = super()._options_in_state(rows)
        if self.classes and rows.context.classes["label", rows.context.name].are_classes_the_sorted_folders:
            del options["classes"]
        return options


def _root(path: str | os.PathLike[str]) -> str:
    if not (text := os.path.expanduser(path)):
        raise ext.ConfigError("path: it is empty. Name a folder.")
    return text.rstrip("/") if "://" in text else os.path.abspath(text)


_Metadata = dict[str, tuple[ext.File, list[Record]]]  # by an image's path: its metadata file, and its rows


class _Annotations(NamedTuple):
    """What the source as a whole has, besides images."""

    labels: dict[str, int]  # by the name of a folder, in order
    are_classes_given: bool
    are_classes_the_sorted_folders: bool
    metadata: _Metadata
    captioned: str | None  # any image that has a caption

    def lack(self, image: str, *, has_caption: bool) -> str | None:
        """What this image lacks that others have."""
        if self.metadata and image not in self.metadata:
            return f"has no row in a metadata file, though {next(iter(self.metadata))} has. Add one."
        if self.captioned and not has_caption and not self.metadata:
            return f"has no caption in a .txt beside it, though {self.captioned} has. Add one."
        return None


class _Images(ext.FolderShard):
    """The images of one folder. An image with several rows of metadata is a record for each."""

    def __init__(self, files: ext.FileSystem, folder: "_Folder", about: _Annotations) -> None:
        self.name_in_source, self.about = folder.name, about
        for image, *caption in folder.images if about.metadata or about.captioned else ():
            if lack := about.lack(folder.path(image), has_caption=bool(caption)):
                ext.report("missing_side_files", f"path: {folder.path(image)} {lack}")
                break
        records, self._rows, self._metadata_files = folder.images, list[Record](), list[ext.File]()
        if about.metadata:
            no_row: tuple[None, list[Record]] = None, [{}]
            found = [about.metadata.get(folder.path(paths[0]), no_row) for paths in folder.images]
            records = [paths for paths, (_, rows) in zip(folder.images, found, strict=True) for _ in rows]
            self._rows = [row for _, rows in found for row in rows]
            self._metadata_files = list(dict.fromkeys(file for file, _ in found if file))
        super().__init__(files, folder.location, records)

    @property
    def files(self) -> Sequence[ext.File]:
        return *super().files, *self._metadata_files

    @property
    def identity(self) -> Any:
        return [super().identity, self.name_in_source]

    @property
    def cache_key(self) -> str:
        about, name = self.about, self.name_in_source
        others = [about.labels.get(name), bool(about.captioned), bool(about.metadata)]
        return digest(super().cache_key, name, [file.cache_key for file in self._metadata_files], others)

    def parse(self, files: Sequence[ext.File]) -> dict[str, Any] | ext.BadContent:
        image, *captions = files
        if lack := self.about.lack(image.path, has_caption=bool(captions)):
            return ext.BadContent(f"it {lack}")
        record: dict[str, Any] = {"image": image.read(0, image.size)}
        if self.about.labels:
            record["label"] = np.int32(self.about.labels[self.name_in_source])
        # Metadata may hold captions under another name, which a class's name must not hide.
        if self.about.labels and not self.about.metadata:
            record["text"] = self.name_in_source
        if captions:
            record["text"] = _read_caption(captions[0])
        return record

    def read(self, numbers: np.ndarray) -> Sequence[Record | ext.BadContent]:
        records = list(super().read(numbers))
        for i, number in enumerate(numbers.tolist() if self._rows else ()):
            if not isinstance(record := records[i], ext.BadContent):
                # The row's text comes before a `.txt`, and a label that `classes` asked for before the row's.
                own = {name: record[name] for name in ("image", "label") if name in record}
                records[i] = {**record, **self._rows[number], **own}
        return records


def _read_caption(file: ext.File) -> str:
    with ext.open_text(file) as text:
        caption = text.stream.read(_LONGEST_CAPTION + 1)
    if len(caption) > _LONGEST_CAPTION:
        raise ext.DataError(f"its caption has over {_LONGEST_CAPTION:,} characters. Shorten it.")
    if not is_valid(caption):
        raise ext.DataError(f"{file.path}: this is not valid UTF-8. Save it as UTF-8.")
    return caption.strip()


# Listing

_IMAGES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pfm", ".jp2", ".j2k"),
)
# Archives, and the kinds of image that are not decoded.
_OTHER_IMAGES = re.compile(
    r"\.(zip|tar|tgz|7z|rar|hei[cf]|jxl|dcm|dicom|nii|exr|hdr|tga|psd|svs|dng|cr[23]|nef|arw)(\.[a-z0-9]+)?$"
    rf"|({'|'.join(map(re.escape, _IMAGES))})\.(gz|bz2|xz|zst)$"
)
# Any other file may be an image that lacks its ending, unless it has one of these.
_NO_IMAGES = re.compile(r"\.(txt|json|jsonl|xml|md|csv|tsv|parquet|ya?ml|ini|db|py|sh)$|^license$|^readme$")
IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|.{128}DICM", re.DOTALL)
_HEAD_BYTES = 132


class _Folder:
    """A folder in `root` with all that is below it. Without a `name`, the files directly in `root`."""

    def __init__(self, root: str, name: str) -> None:
        self.root, self.name, self.location = root, name, os.path.join(root, name) if name else root
        # These are paths from `location`, in torchvision's order.
        self.images: list[tuple[str, ...]] = []  # each image, and its caption if it has one
        self.with_images: list[str] = []  # the folders that hold images
        self.others: list[str] = []  # the files that are named after no image

    def path(self, below: str) -> str:
        return os.path.join(self.location, below)

    def add(self, inner: str, names: list[str]) -> None:
        """Adds the files that lie directly in the folder `inner`."""
        prefix = os.path.join(inner, "")
        images = sorted(name for name in names if name.lower().endswith(_IMAGES))
        others = sorted(set(names).difference(images))
        captions = {name[:-4]: prefix + name for name in others if name.lower().endswith(".txt")}
        for image in images:
            caption = captions and (captions.get(image) or captions.get(image.rpartition(".")[0]))
            self.images.append((prefix + image, caption) if caption else (prefix + image,))
        if images:
            self.with_images.append(inner)
        stems = {*images, *(image.rpartition(".")[0] for image in images)} if others else set()
        self.others += [prefix + name for name in others if name.rpartition(".")[0] not in stems]

    def add_all(self, files: ext.FileSystem) -> None:
        """Lists a level at a time, so that requests to a bucket overlap."""
        level, listed = [""], dict[str, tuple[list[str], list[str]]]()
        while level:
            listed.update(zip(level, files.map(files.names, map(self.path, level)), strict=True))
            level = [os.path.join(inner, name) for inner in level for name in listed[inner][1]]
        for inner in sorted(listed):
            self.add(inner, listed[inner][0])


def _list_root(files: ext.FileSystem, root: str) -> list[_Folder]:
    """The files directly in `root`, and then its folders in sorted order."""
    own, names = files.names(root)
    folders = [_Folder(root, name) for name in ("", *sorted(names))]
    folders[0].add("", own)
    files.map(lambda folder: folder.add_all(files), folders[1:])
    if not any(folder.images for folder in folders):
        ext.find_files(files, root, lambda file: False)  # For a folder, its error says what is there.
        raise ext.ConfigError(f"path: {root} is not a folder. Name folders, not files or globs.")
    return folders


def _names_outside(files: ext.FileSystem, path: str) -> tuple[list[str], list[str]]:
    """The files and folders in a folder outside the source, so what is wrong with it is no error."""
    with contextlib.suppress(OSError, ext.ConfigError, ext.DataError), checks.holding():
        if "/" in path:
            return files.names(path)
    return [], []


def _check_unread(files: ext.FileSystem, folders: list[_Folder]) -> None:
    """Reports a file that holds images but is not read. Of unknown files, it opens one with each ending."""
    paths = {
        os.path.basename(name).lower(): folder.path(name) for folder in folders for name in folder.others
    }
    unknown = {os.path.splitext(name)[1]: path for name, path in paths.items() if not _NO_IMAGES.search(name)}

    def is_image(path: str) -> bool:
        file = files.file(path)
        return bool(file and IMAGE_START.match(file.read(0, min(file.size, _HEAD_BYTES))))

    by_name = (path for name, path in paths.items() if _OTHER_IMAGES.search(name))
    if path := next(by_name, None) or next(filter(is_image, unknown.values()), None):
        ext.report(
            "unread_files",
            f"path: {path} would be left out, since it is not named as a JPEG, PNG or the like. Convert, "
            "unpack or rename it, or move it away.",
        )


def _check_held_out(folders: list[_Folder], classes: Collection[str]) -> None:
    """Reports a root whose folders or images are named after different splits.

    Not every mention of a split counts, since `test_tube` is a class.
    """
    names_in = {
        folder.path(inner).rstrip("/"): ["" if folder.name in classes else folder.name, *inner.split("/")]
        for folder in folders
        for inner in folder.with_images
    }
    splits = splits_among(set().union(*names_in.values()))
    by_splits: dict[frozenset[str | None], str] = {}
    for path, names in names_in.items():
        by_splits.setdefault(frozenset(map(splits.get, names)) - {None}, path)
    held_out = next((path for splits, path in by_splits.items() if splits - {"train"}), None)
    if held_out and len(by_splits) > 1:
        report_two_splits(held_out, next(path for path in by_splits.values() if path != held_out))
    for folder in folders:
        _check_image_names(folder)


def _check_image_names(folder: _Folder) -> None:
    """A stray `test.png` is no split, so this takes `val_1.jpg` for one only beside a `train_1.jpg`."""
    paths = [image[0] for image in folder.images]
    training = next((path for path in paths if "train" in path.lower().rpartition("/")[2]), "")
    found = re.match(r"(?i)(.*?)(train[^.]*)", training.rpartition("/")[2])
    if found and split_named(found[2]):
        for path in paths:
            rest = path.rpartition("/")[2].removeprefix(found[1])
            if "train" not in rest and split_named(rest.partition(".")[0]) not in (None, "train"):
                report_two_splits(folder.path(path), folder.path(training))
                return


# Classes

_NUMBERED = re.compile(r"([^0-9]*)([0-9]+).*")
_STORAGE = re.compile(r"(?i)images|imgs|(part|shard|batch|chunk|fold)[ _-]?[0-9]+")


def _check_given_classes(names: list[str], folders: list[_Folder]) -> None:
    known = {"", *names}
    for folder in folders:
        if names and folder.images and folder.name not in known:
            raise ext.ConfigError(
                f"classes: it lacks the folder {ext.quoted(folder.name)} of {folder.root}. Add it, or move "
                f"the folder away. {suggest(folder.name, names)}"
            )


def _find_classes(files: ext.FileSystem, listed: list[_Folder], *, has_captions: bool) -> list[str]:
    """The folders' sorted names, or none if the folders only store the images."""
    tops, folders = [top for top in listed if not top.name], [folder for folder in listed if folder.name]
    names = sorted({folder.name for folder in folders})
    filled = sorted({folder.name for folder in folders if folder.images})
    is_img2dataset = filled and any(f"{filled[0]}_stats.json" in top.others for top in tops)
    if not filled or is_img2dataset or (has_captions and any(top.images for top in tops)):
        return []
    if refusal := _other_meaning(names, filled):
        if has_captions:
            return []
        raise refusal
    others_have_more = _compare_with_other_splits(files, [top.root for top in tops], names)
    if len(filled) == 1 and not others_have_more:
        inner = {path.partition("/")[0] for folder in folders for path in folder.with_images}
        if len(inner) > 1 and not has_captions:
            only = next(folder.location for folder in folders if folder.images)
            raise ext.ConfigError(
                f"path: its one folder, {only}, would be the only class. If the folders in it are the "
                "classes, name it in `path`. For images without labels, set:",
                "classes: []",
            )
        return []
    # A bucket has no empty folders, so a copy there would have other labels.
    if empty := next((folder for folder in folders if not folder.images), None):
        raise _no_labels(f"{empty.location} holds no image, but would count as a class", filled)
    return names


def _other_meaning(names: list[str], filled: list[str]) -> ext.ConfigError | None:
    """The refusal of sorted names that are splits, storage, or numbers that disagree with their places."""
    if len(splits := list(splits_among(names))) > 1:
        return _no_labels(f"the folders {ext.quoted(splits)} are splits by name", names)
    if len(filled) > 1 and (storage := next(filter(_STORAGE.fullmatch, filled), None)):
        return _no_labels(f"the folder {ext.quoted(storage)} is no class by name", [])
    found = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    numbered = [match[0] for match in found]
    others = sorted(set(names).difference(numbered))  # One may be a class for the rest.
    if len(found) < 2 or len(others) > 1 or len({match[1] for match in found}) > 1:
        return None
    by_number = [match[0] for match in sorted(found, key=lambda match: int(match[2]))]
    are_bare = all(map(str.isdecimal, numbered))  # `7` suggests that very label, `class_7` only an order.
    for place, name in enumerate(numbered):
        if int(name) != place if are_bare else name != by_number[place]:
            problem = f"the numbered folder {ext.quoted(name)} would get label {names.index(name)}"
            return _no_labels(problem, by_number + others)
    return None


def _compare_with_other_splits(files: ext.FileSystem, roots: list[str], names: list[str]) -> bool:
    """Refuses labels that would mean other classes in another split. Says whether any has more classes."""
    has_more = False
    for other, split in dict(pair for root in roots for pair in _other_splits(files, root)).items():
        theirs = sorted(_names_outside(files, other)[1])
        together = sorted({*names, *theirs})
        if set(theirs).isdisjoint(names):  # Few-shot and retrieval sets test on other classes.
            continue
        if together[: len(names)] != names:
            lacking = min(set(theirs).difference(names))
            raise _no_labels(f"the source lacks the class {ext.quoted(lacking)} of {other}", together)
        if split == "train" and together[: len(theirs)] != theirs:
            further = min(set(names).difference(theirs))
            raise _no_labels(f"{other} lacks the class {ext.quoted(further)}", together)
        has_more |= len(together) > len(names)
    return has_more


def _other_splits(files: ext.FileSystem, root: str) -> list[tuple[str, str]]:
    """Each other split's root and name: `data/train/images` is one for `data/val/images`."""
    for path in (root, os.path.dirname(root)):
        parent, own = os.path.split(path)
        if mentions_a_split(own):
            splits = splits_among(sorted(_names_outside(files, parent)[1]))
            if splits.pop(own, None):
                return [(os.path.join(parent, name) + root[len(path) :], splits[name]) for name in splits]
    return []


def _no_labels(problem: str, suggested: Iterable[str]) -> ext.ConfigError:
    return ext.ConfigError(
        f"classes: {problem}, so the folders do not tell the labels. List the classes in the order of their "
        "labels, alike for every split and source, or give [] for no labels. For example:",
        f"classes: {json.dumps(list(suggested), ensure_ascii=False)}",
    )


# Hugging Face's metadata files, in which each row names an image and gives its other columns

_METADATA_FORMATS = {"metadata.csv": Csv, "metadata.jsonl": Json, "metadata.parquet": Arrow}
_IMAGE_COLUMNS = ("file_name", "image_file_name")
_MEANT_FOR_IMAGES = re.compile(r"(?i)^(text|captions?)$|file_name")


def _read_metadata(
    files: ext.FileSystem, folders: list[_Folder], columns: dict[str, str] | None
) -> _Metadata:
    """`columns` is the source's key, which tells a CSV's text from its numbers."""
    paths = [folder.path(name) for folder in folders for name in folder.others]
    paths = [path for path in paths if os.path.basename(path) in _METADATA_FORMATS]
    roots = [folder.root for folder in folders if not folder.name]
    if not paths:  # A file beside `train` and `test` may describe both.
        for parent in dict.fromkeys(
            parent for parent, name in map(os.path.split, roots) if split_named(name)
        ):
            names = _METADATA_FORMATS.keys() & _names_outside(files, parent)[0]
            paths += [os.path.join(parent, name) for name in sorted(names)]
    if not paths:
        return {}
    images = {folder.path(image[0]) for folder in folders for image in folder.images}

    def read(path: str) -> tuple[ext.File, list[tuple[str, Record]]]:
        (shard,) = _METADATA_FORMATS[os.path.basename(path)](path=path, columns=columns).shards(files)
        refuse_pointer(shard.file)
        return shard.file, list(_metadata_rows(shard, os.path.dirname(path), images, roots))

    metadata: _Metadata = {}
    for file, rows in files.map(read, paths):
        for image, row in rows:
            first, its_rows = metadata.setdefault(image, (file, []))
            if first is not file:
                raise ext.ConfigError(
                    f"path: both {first.path} and {file.path} describe {image}. Keep one of them."
                )
            its_rows.append(row)
    return metadata


def _metadata_rows(
    shard: ext.Shard, folder: str, images: set[str], roots: list[str]
) -> Iterator[tuple[str, Record]]:
    """Each row's image and other columns. A file that names no image is another program's, and has none."""
    prefixes = tuple(os.path.join(root, "") for root in roots)
    column, is_inside = None, os.path.join(folder, "").startswith(prefixes)
    for number, item in enumerate(shard.scan()):
        record, line = (item.record, item.line) if isinstance(item, ext.Scanned) else (item, None)
        where = shard.locate(number, line)
        if isinstance(record, ext.BadContent):  # Never masked: nobody can tell which image it was for.
            raise ext.DataError(f"{where}: {record}")
        if not (column := column or next((name for name in _IMAGE_COLUMNS if name in record), None)):
            if is_inside and any(map(_MEANT_FOR_IMAGES.search, record)):
                ext.report(
                    "ignored_columns",
                    f"path: {where} has no column 'file_name' to name its image, so its columns "
                    f"{ext.quoted(list(record))} would be left out. Rename the one that holds the paths.",
                )
            return
        if not isinstance(name := record.get(column), str):
            raise ext.DataError(
                f"{where}: {column!r} is {ext.quoted(name)}, but must be the path of an image."
            )
        image = os.path.join(folder, posixpath.normpath(name.replace("\\", "/")))
        if image in images:
            yield image, {key: value for key, value in record.items() if key != column}
        elif is_inside or image.startswith(prefixes):
            ext.report(
                "missing_side_files",
                f"path: {where} names {ext.quoted(name)}, but there is no such image in {folder}. Put it "
                "there, or remove the row.",
            )
