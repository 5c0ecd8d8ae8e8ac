"""Finds the images below a folder, with their captions, by names alone."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Collection, Iterator

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import ConfigError, DataError
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths import find_files
from jax_pretrain_data._src.storage.splits import report_two_splits, split_named, splits_among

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
_COMPANIONS = re.compile(r"\.(txt|json|jsonl|xml|md|csv|tsv|parquet|ya?ml|ini|db|py|sh)$|^license$|^readme$")
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|.{128}DICM", re.DOTALL)
_HEAD_BYTES = 132


@dataclasses.dataclass
class Part:
    """A folder in `root` with all that is below it, or else the files that lie directly in `root`."""

    root: str
    name: str  # empty for the latter
    # Each image's path from `folder`, and its caption's if it has one, in torchvision's order.
    images: list[tuple[str, ...]] = dataclasses.field(default_factory=list)
    image_folders: list[str] = dataclasses.field(default_factory=list)  # likewise, those that hold images
    others: list[str] = dataclasses.field(default_factory=list)  # the files that are named after no image

    @property
    def folder(self) -> str:
        return os.path.join(self.root, self.name) if self.name else self.root

    def path(self, below: str) -> str:
        return os.path.join(self.folder, below)

    def add(self, folder: str, names: list[str]) -> None:
        prefix = os.path.join(folder, "")
        images = sorted(name for name in names if name.lower().endswith(_IMAGES))
        others = sorted(set(names).difference(images))
        captions = {name[:-4]: prefix + name for name in others if name.lower().endswith(".txt")}
        for image in images:
            caption = captions and (captions.get(image) or captions.get(image.rpartition(".")[0]))
            self.images.append((prefix + image, caption) if caption else (prefix + image,))
        if images:
            self.image_folders.append(folder)
        stems = {*images, *(image.rpartition(".")[0] for image in images)} if others else set()
        self.others += [prefix + name for name in others if name.rpartition(".")[0] not in stems]


def list_parts(files: FileSystem, root: str) -> list[Part]:
    """The files directly in `root`, and then its folders in sorted order."""
    own, folders = files.names(root)
    parts = [Part(root, name) for name in ("", *sorted(folders))]
    parts[0].add("", own)

    def fill(part: Part) -> None:
        for folder, names in sorted(_walk(files, part.folder)):
            part.add(folder, names)

    files.map(fill, parts[1:])
    if not any(part.images for part in parts):
        find_files(files, root, lambda file: False)  # For a folder, its error says what is there.
        raise ConfigError(f"path: {root} is not a folder. Name folders, not files or globs.")
    return parts


def _walk(files: FileSystem, top: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder's path from `top`, with the names of its files."""
    level = [""]
    while level:
        listed = list(
            zip(level, files.map(lambda one: files.names(os.path.join(top, one)), level), strict=True)
        )
        yield from ((folder, names) for folder, (names, _) in listed)
        level = [os.path.join(folder, name) for folder, (_, inner) in listed for name in inner]


def names_outside(files: FileSystem, folder: str) -> tuple[list[str], list[str]]:
    """The files and folders in a folder outside the source, so what is wrong with it is no error."""
    with contextlib.suppress(OSError, ConfigError, DataError), checks.holding():
        if "/" in folder:
            return files.names(folder)
    return [], []


def check_unread(files: FileSystem, parts: list[Part]) -> None:
    """Reports a file that holds images but is not read. Of the unknown, it opens one with each ending."""
    paths = {os.path.basename(name).lower(): part.path(name) for part in parts for name in part.others}
    unknown = {
        os.path.splitext(name)[1]: path for name, path in paths.items() if not _COMPANIONS.search(name)
    }

    def is_image(path: str) -> bool:
        file = files.file(path)
        return bool(file and _IMAGE_START.match(file.read(0, min(file.size, _HEAD_BYTES))))

    by_name = (path for name, path in paths.items() if _OTHER_IMAGES.search(name))
    if path := next(by_name, None) or next(filter(is_image, unknown.values()), None):
        checks.report(
            "unread_files",
            f"path: {path} would be left out, since it is not named as a JPEG, PNG or the like. Convert, "
            "unpack or rename it, or move it away.",
        )


def check_held_out(parts: list[Part], classes: Collection[str]) -> None:
    """Reports one root whose folders or images are named after different splits.

    Not every mention of a split counts, since `test_tube` is a class.
    """
    names_in = {
        part.path(folder).rstrip("/"): ["" if part.name in classes else part.name, *folder.split("/")]
        for part in parts
        for folder in part.image_folders
    }
    splits = splits_among(set().union(*names_in.values()))
    by_splits: dict[frozenset[str | None], str] = {}
    for path, names in names_in.items():
        by_splits.setdefault(frozenset(map(splits.get, names)) - {None}, path)
    held_out = next((path for splits, path in by_splits.items() if splits - {"train"}), None)
    if held_out and len(by_splits) > 1:
        report_two_splits(held_out, next(path for path in by_splits.values() if path != held_out))
    for part in parts:
        _check_image_names(part)


def _check_image_names(part: Part) -> None:
    """A stray `test.png` is no split, so this takes `val_1.jpg` for one only beside a `train_1.jpg`."""
    paths = [image[0] for image in part.images]
    training = next((path for path in paths if "train" in path.lower().rpartition("/")[2]), None)
    if training and (found := re.match(r"(?i)(.*?)(train[^.]*)", training.rpartition("/")[2])):
        for path in paths if split_named(found[2]) else ():
            rest = path.rpartition("/")[2].removeprefix(found[1])
            if "train" not in rest and split_named(rest.partition(".")[0]) not in (None, "train"):
                report_two_splits(part.path(path), part.path(training))
                return
