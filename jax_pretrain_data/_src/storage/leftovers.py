"""What other programs leave among data files, told by name.

A path is one below the folder that the user named, with a slash in front. A glob that has `spelt` a leftover
out asks for it.
"""

import re

from jax_pretrain_data._src.storage.contents.signatures import TEXT_FORMATS, format_by_name


def _any_of(*patterns: str) -> re.Pattern[str]:
    """A search is several times faster if every alternative starts with a plain character."""
    return re.compile("|".join(patterns))


# Never data, though the name may end as a data file's does.
_NEVER_DATA = _any_of(
    # Spark, Hadoop, Delta and Databricks
    r"/_(delta_log|change_data|spark_metadata|symlink_format_manifest)/|/_(started|committed)_(?=[0-9v])",
    r"/_(SUCCESS|metadata|common_metadata)$|_\$folder\$$",
    # datatrove, and Hugging Face
    r"/(executor\.(json|pik)|ranks_to_run[^/]*\.json|stats/[0-9]{5}\.json|logs/task_[0-9]{5}\.log)$",
    r"^/refs/[^.]*$",
    r"/(dataset_infos?|dataset_dict|config|croissant)\.json$|/blobs/(?=[0-9a-f]{40})",
    # Operating systems, archivers, locks and backups
    r"/(__MACOSX|@eaDir|PaxHeaders?[.0-9]*|\$RECYCLE\.BIN|#recycle|#snapshot)/",
    r"/(Icon\r|Thumbs\.db|desktop\.ini|pax_global_header|(?i:lock\.mdb))$|mdb-lock$",
    r"\.(lock|crc|dvc|bak|old|orig)$|~$|_(BACKUP|BASE|LOCAL|REMOTE)_(?=[0-9]+\.[^/]*$)",
    # Notes. Most of these names could be a document's too, unless they are in capitals.
    r"/(?i:(readme|licen[cs]e|dataset_info)(?=(\.([^/]*\.)?(txt|text|md|rst|json))?$)|requirements\.txt$)",
    r"/(README|LICEN[CS]E|COPYING|NOTICE|CHANGELOG|CITATION|AUTHORS|MANIFEST)(?=([_-][A-Za-z][^/]*)?(\.txt|\.md)?$)",
)
_CHECKSUMS = re.compile(r"(?i)(md5|sha[0-9]+|check)sums?(?=(\.txt)?$)")
_UNFINISHED = _any_of(
    r"/(_temporary|_tmp|_staging|__magic)(?=[/._-])|\.incomplete(?=/|$)",
    r"\.(tmp|temp|part|partial|inprogress|crdownload|download|aria2|_COPYING_)$|_\.gstmp$",
)
# Not data, in a name that the format does not take.
_OTHER_KINDS = _any_of(
    r"(?i:\.(md|rst|pdf|html|xml|bib|cff|py|pyc|ipynb|sh|slurm|json|ya?ml|toml|cfg|ini|log|out|err)$)",
    r"(?i:\.(md5|sha[0-9]+|list|lst|idx|index|lineidx|8b|linelist|chunks|npy|pkl|model|vocab)$)",
    r"(?i:\.(png|jpe?g|gif|webp|svg|bmp|tiff?|wav|flac|mp[34])$)|^([A-Z_]+|Makefile|Dockerfile)$",
)
_DESCRIPTION = re.compile(
    r"(?i)(^|[._-])(notes?|card|log|stats|summary|info|meta|metadata|manifest|index|state|features|files|urls"
    r"|tokenizer|config|vocab|merges)\.(txt|md|csv|json)$|(^|[._-])(prompts|templates|classes|labels)\.txt$"
)
_RECORD_FORMATS = (*TEXT_FORMATS, "arrow", "webdataset", "tf_example", "mds", "lmdb")


def is_never_data(path: str, spelt: str = "") -> bool:
    """Whether `path` is bookkeeping, a backup, or notes on the data."""
    return bool(
        _unasked(_NEVER_DATA, path, spelt) or ("sum" in path.lower() and _unasked(_CHECKSUMS, path, spelt))
    )


def unfinished_mark(path: str, spelt: str = "") -> re.Match[str] | None:
    """The part of `path` which says that its writer has not finished.

    >>> unfinished_mark("/_temporary/0/a.json")[0], unfinished_mark("/_temporary/0/a.json", "_temporary/**")
    ('/_temporary', None)
    """
    return _unasked(_UNFINISHED, path, spelt)


def _unasked(pattern: re.Pattern[str], path: str, spelt: str) -> re.Match[str] | None:
    if not pattern.search(path):
        return None
    return next((found for found in pattern.finditer(path) if found[0].strip("/") not in spelt), None)


def is_description(name: str) -> bool:
    return bool(_DESCRIPTION.search(name))


def may_be_data(name: str, format: str | None) -> bool:
    """Whether a file that `format` does not take by its name may hold its data all the same.

    >>> [may_be_data(name, "json") for name in ("a.jsonlines", "part-0", "a.txt", "notes.txt", "load.py")]
    [True, True, True, False, False]
    """
    if is_description(name):
        return False
    if _OTHER_KINDS.search(name):
        return format == "text" and name.endswith((".md", ".rst")) and not name.partition(".")[0].isupper()
    other = format_by_name(name)
    if other in (None, format, format == "megatron" and "tokens"):
        return True
    # Token ids lie beside what they were made from, and binary shards beside lists and tables about them.
    return {format, other} <= {*_RECORD_FORMATS} and (format in TEXT_FORMATS or other not in ("text", "csv"))
