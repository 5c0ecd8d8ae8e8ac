"""Reads an `image` that only names a file.

The data chooses the name, so it may not lead out of a folder: the source's `image_root`, or else that of the
record's own file. A path learns its folder when its record is read, and is checked when its image is.
"""

import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from jax_pretrain_data._src.core.errors import BadContent, DataError, quoted
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import pointer_problem
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.columns import Record

_NAME = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,4096}")
_LARGEST_FILE = 2 << 30
_HUB_SNAPSHOT = re.compile(r"(.*)/snapshots/[0-9a-f]{40}(/|$)")


class MissingImage(DataError):
    """A record names a file that is not there."""


class _Rooted(str):
    """The text that a record holds, which is all that other code sees. It also knows where it starts from."""

    root: str
    files: FileSystem


class ImagePaths:
    """Tells a source's paths their folder. `root` is its `image_root`, or empty."""

    def __init__(self, root: str, files: FileSystem) -> None:
        self._root, self._files, self._here = os.path.expanduser(root), files, os.getcwd()

    def rooted(self, record: Record | BadContent, file: File) -> Record | BadContent:
        """A record of `file`, in which an image's path has learnt its folder."""
        if isinstance(record, BadContent) or "image" not in record:
            return record
        return {**record, "image": self.rooted_image(record["image"], file)}

    def rooted_image(self, image: Any, file: File) -> Any:
        """`rooted` for one image, in whichever form it is stored."""
        if isinstance(image, Mapping) and isinstance(image.get("path"), str):
            return {**image, "path": self._path(image["path"], file)}
        return self._path(image, file) if isinstance(image, str) else image

    def _path(self, text: str, file: File) -> str:
        path = _Rooted(text)
        root = self._root or os.path.dirname(file.path)
        path.root = root if "://" in root else os.path.join(self._here, root)
        path.files = self._files
        return path


def stored_image(image: Any, files: FileSystem, limit: int = _LARGEST_FILE) -> Any:
    """The bytes of the file that `image` names or holds as a mapping. Anything else comes back as it is.

    Of a file that it names, only the first `limit` bytes are read.
    """
    if isinstance(image, Mapping):
        if image.get("bytes") is not None:
            return image["bytes"]
        if not isinstance(image.get("path"), str | os.PathLike):
            raise BadContent(f"'image' is {quoted(image)}, but such a mapping must have `bytes` or a `path`.")
        image = image["path"]
    if isinstance(image, os.PathLike):  # No file can hold one, so it comes from the user's own code.
        return _read(os.fspath(image), files, limit)
    if isinstance(image, _Rooted):
        fix = "Correct it, or set the source's image_root."
        return _read(
            _within(image.root, str(image), fix), image.files, limit, ", or set the source's image_root"
        )
    if isinstance(image, str):
        return _read(_within(os.getcwd(), image, "In your own code, give a pathlib.Path."), files, limit)
    return image


def _within(root: str, text: str, fix: str) -> str:
    """The path that `text` stands for, unless that is outside `root`.

    >>> _within("s3://bucket/set/", "a/../images\\\\1.jpg", "")
    's3://bucket/set/images/1.jpg'
    """
    if not _NAME.fullmatch(text):
        raise BadContent(f"'image' is {quoted(text)}, which is neither a path nor the bytes of a file.")
    if re.match(r"(?i)https?://|data:", text):
        raise BadContent(f"'image' is the address {quoted(text)}. Download it, and store its bytes or path.")
    is_local = "://" not in root
    root, given = _tidy(root), text.replace("\\", "/")
    path = _tidy(given if "://" in given else posixpath.join(root, given))
    if not _is_below(path, root):
        raise BadContent(f"the image's path, {quoted(text)}, leads out of the folder {root}. {fix}")
    if is_local and not _is_below(target := os.path.realpath(path), real_root := os.path.realpath(root)):
        # In the Hub's cache, each file of a revision is a link to one of its repository's blobs.
        snapshot = _HUB_SNAPSHOT.match(real_root)
        if not (snapshot and _is_below(target, f"{snapshot[1]}/blobs")):
            raise BadContent(
                f"the image's path, {quoted(text)}, leads out of the folder {root} through a link, to "
                f"{quoted(target)}. {fix}"
            )
    return path


def _tidy(path: str) -> str:
    """Without `.` and `..`. A URL loses a slash in `normpath`, and its scheme to too many `..`."""
    return re.sub(r"^(\w+):/", r"\1://", posixpath.normpath(path))


def _is_below(path: str, folder: str) -> bool:
    return path.startswith(folder.rstrip("/") + "/")


def _read(path: str, files: FileSystem, limit: int, other_fix: str = "") -> bytes:
    if not (file := files.file(path)):  # Not bad content, since another host may well have the file.
        raise MissingImage(
            f"{path}: a record names this image file, but it is missing. Put it there{other_fix}."
        )
    if file.size > _LARGEST_FILE:
        raise BadContent(f"{path} has {file.size:,} bytes, but an image may have 2 GiB. Shrink it.")
    data = file.read(0, min(file.size, limit))
    if problem := pointer_problem(data[:1024]):
        raise DataError(f"{path}: {problem}")
    return data
