"""What a file is, told by its name or by its first bytes.

The knowledge is in tables, and `paths.py` applies those of names to the files of a folder or glob:

- *Leftovers* are what other programs leave among data: bookkeeping, backups and notes. They are passed over.
- *Unfinished* files are refused, unless their writer did finish later.
- Any other file that the format does not take is refused if it `may_be_data`.

A reader that cannot parse a file calls `refuse_other_kind`, so that its error says what the file really is.
"""

import re
from collections.abc import Collection

from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.storage.file import File

TEXT_FORMATS = ("text", "json", "csv")
_RECORD_FORMATS = {*TEXT_FORMATS, "arrow", "webdataset", "tf_example", "mds", "lmdb"}
_READ_COMPRESSED = _RECORD_FORMATS - {"arrow", "lmdb"}
_EXTENSIONS = {
    "text": "txt|text",
    "json": "json|jsonl|ndjson",
    "csv": "csv|tsv",
    "arrow": "parquet|parq|pq|arrows?|feather|ipc",
    "tf_example": "(tfrecords?|tfrec|array_?record)(-[0-9]+-of-[0-9]+)?",
    "webdataset": "tar|tgz|tbz2|txz|tzst",
    "mds": "mds",
    "lmdb": "lmdb|mdb",
    "bert_hdf5": "h5|hdf5",
    "megatron": r"(?<!\.tar\.)idx",
    "tokens": "npy|bin|ds",
    "image_folder": "jpe?g|png|webp|tiff?|bmp",
}
_FORMAT = re.compile(
    rf"(?i)\.(?:{'|'.join(f'(?P<{format}>{ends})' for format, ends in _EXTENSIONS.items())})"
    r"(?:\.(?:gz|gzip|zst|zstd|xz|bz2|lz4|br|snappy))?$"
)
# The formats that a format's side files would be for, going by their names.
_SIDE_FILES = {"megatron": {"tokens"}, "tokens": {"csv"}, "mds": {"json"}, "webdataset": {"arrow", "json"}}

# These two are searched for in a path below the folder that the user named, with a slash in front.
LEFTOVER = re.compile(
    # Spark, Hadoop, Delta and Databricks
    r"/_(delta_log|change_data|spark_metadata|symlink_format_manifest)/|/_(started|committed)_(?=[0-9v])"
    r"|/_(SUCCESS|metadata|common_metadata)$|_\$folder\$$"
    # datatrove, and Hugging Face
    r"|/(executor\.(json|pik)|ranks_to_run[^/]*\.json|stats/[0-9]{5}\.json|logs/task_[0-9]{5}\.log)$"
    r"|/(dataset_infos?|dataset_dict|config|croissant)\.json$|/blobs/(?=[0-9a-f]{40})|^/refs/[^.]*$"
    # Operating systems, archivers, locks, backups and checksums
    r"|/(__MACOSX|@eaDir|PaxHeaders?[.0-9]*|\$RECYCLE\.BIN|#recycle|#snapshot)/"
    r"|/(Icon\r|Thumbs\.db|desktop\.ini|pax_global_header|(?i:lock\.mdb))$|mdb-lock$"
    r"|\.(lock|crc|dvc|bak|old|orig)$|~$|_(BACKUP|BASE|LOCAL|REMOTE)_(?=[0-9]+\.[^/]*$)"
    r"|[mMsScC](?i:(?<=m)d5|(?<=s)ha[0-9]+|(?<=c)heck)(?i:sums?(?=(\.txt)?$))"
    # Notes. Most of these names could be a document's too, unless they are in capitals.
    r"|/(?i:(readme|licen[cs]e|dataset_info)(?=(\.([^/]*\.)?(txt|text|md|rst|json))?$)|requirements\.txt$)"
    r"|/(README|LICEN[CS]E|COPYING|NOTICE|CHANGELOG|CITATION|AUTHORS|MANIFEST)"
    r"(?=([_-][A-Za-z][^/]*)?(\.txt|\.md)?$)"
)
UNFINISHED = re.compile(
    r"/(_temporary|_tmp|_staging|__magic)(?=[/._-])|\.incomplete(?=/|$)"
    r"|\.(tmp|temp|part|partial|inprogress|crdownload|download|aria2|_COPYING_)$|_\.gstmp$"
)
# These two are searched for in a name: files about the data, and code, logs, indexes and media.
DESCRIPTION = re.compile(
    r"(?i)(^|[._-])(notes?|card|log|stats|summary|info|meta|metadata|manifest|index|state|features|files|urls"
    r"|tokenizer|config|vocab|merges)\.(txt|md|csv|json)$|(^|[._-])(prompts|templates|classes|labels)\.txt$"
)
_OTHER_PURPOSE = re.compile(
    r"(?i:\.(md|rst|pdf|html|xml|bib|cff|py|pyc|ipynb|sh|slurm|json|ya?ml|toml|cfg|ini|log|out|err"
    r"|md5|sha[0-9]+|list|lst|idx|index|lineidx|8b|linelist|chunks|npy|pkl|model|vocab"
    r"|png|jpe?g|gif|webp|svg|bmp|tiff?|wav|flac|mp[34])$)|^([A-Z_]+|Makefile|Dockerfile)$"
)

# What Git keeps in place of a large file, and the command that fetches the file.
_POINTERS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\s": ("a Git LFS pointer", "git lfs pull"),
    rb"# xet version 0\s": ("a Git Xet pointer", "git xet checkout"),
    rb"(/|(\.\./)*\.git/)annex/objects/\S+\s*\Z": ("a git-annex pointer", "git annex get"),
}

_POINTER_SIZES = range(32, 1025)  # in bytes

# By a file's first bytes: what it is, and what to do with it.
_HEAD_BYTES = 512
_UNPACK = "Unpack it"
_SIGNATURES = {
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
_WEAK_SIGNATURES = {
    rb"\x5d\0\0.{9}[\0\xff]\0": ("in the legacy .lzma format", _UNPACK),
    rb"\x1f\x9d": ("in the legacy .Z format", _UNPACK),
}


def format_by_name(name: str) -> str | None:
    """The format that reads files with such names.

    >>> format_by_name("a.jsonl.zst"), format_by_name("c4.array_record-00001-of-01024"), format_by_name("a")
    ('json', 'tf_example', None)
    """
    return found.lastgroup if (found := _FORMAT.search(name)) else None


def format_by_content(file: File) -> str | None:
    """The format that a file's first bytes call for, if they call for one."""
    head = file.read(0, min(file.size, _HEAD_BYTES))
    fix = next((fix for pattern, (_, fix) in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), "")
    return found[1] if (found := re.search(r"`format: (\w+)`", fix)) else None


def main_format(formats: Collection[str | None]) -> str | None:
    """The one format that a folder is for, given `format_by_name` of its files.

    >>> main_format(["json", "mds", None]), main_format(["json", "text"])
    ('mds', None)
    """
    main = set(formats).difference([None], *(_SIDE_FILES.get(name or "", ()) for name in formats))
    return main.pop() if len(main) == 1 else None


def may_be_data(name: str, format: str | None) -> bool:
    """Whether a file that `format` does not take by its name may hold its data all the same.

    >>> [may_be_data(name, "json") for name in ("a.jsonlines", "part-0", "a.txt", "notes.txt", "load.py")]
    [True, True, True, False, False]
    """
    if DESCRIPTION.search(name):
        return False
    if _OTHER_PURPOSE.search(name):
        return format == "text" and name.endswith((".md", ".rst")) and not name.partition(".")[0].isupper()
    other = format_by_name(name)
    if other in (None, format) or (format, other) == ("megatron", "tokens"):
        return True
    # Token ids lie beside what they were made from, and binary shards beside lists and tables about them.
    return {format, other} <= _RECORD_FORMATS and (format in TEXT_FORMATS or other not in ("text", "csv"))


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


def refuse_other_kind(file: File, *formats: str, head: bytes | None = None) -> None:
    """Raises a `DataError` if the first bytes of `file`, or else its name, show that it is not for `formats`.

    Args:
        head: The file's first bytes after decompressing. By default, the stored ones are read.
    """
    refuse_pointer(file)
    head = file.read(0, min(file.size, _HEAD_BYTES)) if head is None else head[:_HEAD_BYTES]
    by_name = format_by_name(file.name)
    signatures = _SIGNATURES if "tokens" in (by_name, *formats) else _SIGNATURES | _WEAK_SIGNATURES
    for pattern, (kind, fix) in signatures.items():
        if re.match(pattern, head, re.DOTALL):
            if any(f"`format: {name}`" in fix for name in formats):
                return
            if kind.startswith("compressed") and by_name in _READ_COMPRESSED and by_name not in formats:
                fix += f", or set `format: {by_name}`"
            raise DataError(f"{file.path}: this is {kind}. {fix}.")
    if by_name not in (None, *formats):
        raise DataError(f"{file.path}: by its name, this file is for `format: {by_name}`. Set that.")
