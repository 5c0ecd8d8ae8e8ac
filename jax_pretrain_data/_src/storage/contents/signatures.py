"""Files that are not what their names say, told by their first bytes."""

import re
from collections.abc import Collection

from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.storage.file import File

_POINTER_SIZES = range(32, 1025)  # in bytes
_POINTERS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\s": ("a Git LFS pointer", "git lfs pull"),
    rb"# xet version 0\s": ("a Git Xet pointer", "git xet checkout"),
    rb"(/|(\.\./)*\.git/)annex/objects/\S+\s*\Z": ("a git-annex pointer", "git annex get"),
}

_HEAD_BYTES = 512  # enough to tell any kind

_UNPACK = "Unpack it"
_KINDS = {
    rb"PK\x03\x04": ("a zip archive", _UNPACK),
    rb".{257}ustar(\x0000|  \0)": ("a tar archive", "Unpack it, or set `format: webdataset`"),
    rb"7z\xbc\xaf\x27\x1c": ("a 7z archive", _UNPACK),
    rb"Rar!\x1a\x07": ("a RAR archive", _UNPACK),
    rb"\x1f\x8b\x08[\0-\x1f].{4}[\0\2\4][\0-\x13\xff]": ("compressed with gzip", _UNPACK),
    rb"BZh[1-9]1AY&SY": ("compressed with bzip2", _UNPACK),
    rb"\xfd7zXZ\0": ("compressed with xz", _UNPACK),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", _UNPACK),
    rb"\x04\x22\x4d\x18": ("compressed with LZ4", _UNPACK),
    rb"\xff\x06\0\0sNaPpY": ("compressed with Snappy", _UNPACK),
    rb"PAR1\x15": ("Parquet", "Set `format: arrow`"),
    rb"ARROW1\0\0": ("an Arrow file", "Set `format: arrow`"),
    rb"\x89HDF\r\n": ("an HDF5 file", "Set `format: bert_hdf5`"),
    rb"MMIDIDX\0\0": ("a Megatron index", "Set `format: megatron`"),
    rb".{16}(.{8})?\xde\xc0\xef\xbe.\0\0\0": ("LMDB", "Set `format: lmdb`"),
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": ("ArrayRecord", "Set `format: tf_example`"),
    rb".{3}\0{5}.{4}\n.{1,5}\n.{1,5}\n": ("TFRecord", "Set `format: tf_example`"),
    rb"\x93NUMPY": ("a NumPy array", "Set `format: tokens`"),
    rb"[\x88\xa1][\xd8\xd9]\x34\x01.{8}\0{64}": ("a token file of llm.c", "Set `format: tokens`"),
    rb'.{12,}?\{"column_encodings": ': ("an MDS shard", "Set `format: mds`, and name its folder"),
    rb"\x80[\x04\x05]\x95.{4}\0{4}": ("a pickle", "Leave it out"),
    rb"\0\x05\x16\x07": ("macOS's notes on another file", "Leave it out"),
    rb"\0GITCRYPT\0": ("encrypted", "Run `git-crypt unlock`"),
}
# One token can spell these, so they count only where the name does not say that the file holds tokens.
_WEAK_KINDS = {
    rb"\x5d\0\0.{9}[\0\xff]\0": ("in the legacy .lzma format", _UNPACK),
    rb"\x1f\x9d": ("in the legacy .Z format", _UNPACK),
}

TEXT_FORMATS = ("text", "json", "csv")
# What each format reads, for files without a signature, and for folders.
_FORMAT_BY_NAME = {
    r"\.(txt|text)": "text",
    r"\.(json|jsonl|ndjson)": "json",
    r"\.(csv|tsv)": "csv",
    r"\.(parquet|parq|pq|arrows?|feather|ipc)": "arrow",
    r"\.(tfrecords?|tfrec|array_?record)(-[0-9]+-of-[0-9]+)?": "tf_example",
    r"\.(tar|tgz|tbz2|txz|tzst)": "webdataset",
    r"\.mds": "mds",
    r"\.(lmdb|mdb)": "lmdb",
    r"\.(h5|hdf5)": "bert_hdf5",
    r"(?<!\.tar)\.idx": "megatron",
    r"\.(npy|bin|ds)": "tokens",
    r"\.(jpe?g|png|webp|tiff?|bmp)": "image_folder",
}
# The formats that a format's side files would be for, going by their names.
_SIDE_FILES = {"megatron": {"tokens"}, "tokens": {"csv"}, "mds": {"json"}, "webdataset": {"arrow", "json"}}
_READ_COMPRESSED = (*TEXT_FORMATS, "tf_example", "webdataset", "mds")
_CODEC = r"(\.(gz|gzip|zst|zstd|xz|bz2|lz4|br|snappy))?$"


def refuse_pointer(file: File) -> None:
    """Raises a `DataError` if `file` is what Git keeps in place of a large file. Only a tiny one is read."""
    if file.size in _POINTER_SIZES and (problem := pointer_problem(file.read(0, file.size))):
        raise DataError(f"{file.path}: {problem}")


def pointer_problem(content: bytes) -> str | None:
    """What to tell the user, if `content` only points to the data.

    >>> pointer_problem(b"/annex/objects/MD5E-s3--ab.txt\\n")
    'this is a git-annex pointer, not the data. Run `git annex get` in its repository.'
    """
    for pattern, (kind, command) in _POINTERS.items():
        if re.match(pattern, content):
            return f"this is {kind}, not the data. Run `{command}` in its repository."
    return None


def format_by_name(name: str) -> str | None:
    """The format that reads files with such names.

    >>> format_by_name("a.jsonl.zst"), format_by_name("c4.array_record-00001-of-01024"), format_by_name("a")
    ('json', 'tf_example', None)
    """
    return next((to for end, to in _FORMAT_BY_NAME.items() if re.search(end + _CODEC, name.lower())), None)


def main_format(by_name: Collection[str | None]) -> str | None:
    """The one format that a folder is for, given `format_by_name` of its files.

    >>> main_format(["json", "mds", None]), main_format(["json", "text"])
    ('mds', None)
    """
    formats = set(filter(None, by_name))
    main = formats.difference(*(_SIDE_FILES.get(name, ()) for name in formats))
    return main.pop() if len(main) == 1 else None


def refuse_other_kind(file: File, *formats: str, head: bytes | None = None) -> None:
    """Raises a `DataError` if the first bytes of `file`, or else its name, show that it is not for `formats`.

    Args:
        head: Its first bytes after decompressing. By default, the stored ones are read.
    """
    refuse_pointer(file)
    head = file.read(0, min(file.size, _HEAD_BYTES)) if head is None else head[:_HEAD_BYTES]
    by_name = format_by_name(file.name)
    kinds = _KINDS if "tokens" in (by_name, *formats) else _KINDS | _WEAK_KINDS
    for pattern, (kind, fix) in kinds.items():
        if re.match(pattern, head, re.DOTALL):
            if any(f"`format: {name}`" in fix for name in formats):
                return
            if kind.startswith("compressed") and by_name in _READ_COMPRESSED and by_name not in formats:
                fix += f", or set `format: {by_name}`"
            raise DataError(f"{file.path}: this is {kind}. {fix}.")
    if by_name not in (None, *formats):
        raise DataError(f"{file.path}: by its name, this file is for `format: {by_name}`. Set that.")
