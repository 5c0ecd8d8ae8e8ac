"""Reads exports of format 1, which release 2 wrote, as if they were of today's format."""

import json
import os
from collections.abc import Mapping
from typing import Any

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.derived import Cache
from jax_pretrain_data._src.derived.cache import ExportedEntry
from jax_pretrain_data._src.derived.export_schema import CONFIG_HEADER, Description, named_paths
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.writing import CLAIM, CONFIG

# Release 2 made none of these checks. Those of hosts and of `--output` do not judge an export, so they stay.
ALLOWED = tuple(name for name in checks.NAMES if name not in ("unchecked_hosts", "dropped_labels"))
ANY_ID = 2**31  # as a `vocab_size`


def description_of(contents: Mapping[str, Any]) -> Description:
    """Today's description, but for the keys that `with_forms` adds. The indexes are too old to use."""
    compared, shards = contents["columns"], []
    for shard in contents["shards"]:
        key = digest("columns", [[shard["cache_key"], contents["settings"][shard["settings"]]], compared])
        shards.append(shard | {"cells": f"v2/columns/{key}" if compared else None})
    return Description(
        shards=shards,
        sizes={path: contents["sizes"][path] for path in named_paths(shards)},
        indexes={},
        compared=compared,
        renamed=contents["keys"]["columns"],
        tokenizer=contents["tokenizer"],
        end_tokens=contents["end_tokens"],
        options=contents["options"],
        version=1,
    )


def with_forms(description: Description, files: Mapping[str, File], cache: Cache) -> Description:
    """Adds what only the footers of the token files say. The cache spares later starts those reads."""

    def footer(shard: Mapping[str, Any]) -> dict[str, Any]:
        entry = ExportedEntry(cache, files[shard["tokens"]], "tokens", shard["file"])
        notes = entry.notes
        return {
            "has_own_targets": notes["own_targets"],
            "holds_documents": notes["documents"],
            "has_dropped_records": bool(notes["dropped"]),
            "bad_records": notes["bad"],
            "build": entry.content_hash(),
        } | {key: notes.get(key, []) for key in ("record_fields", "float_fields", "bool_fields")}

    shards = description.shards
    footers = cache.files.memo.remember(
        "export-footers",
        [shards, description.sizes],
        lambda: json.dumps(cache.files.map(footer, shards)).encode(),
        of=shards[0]["file"],
    )
    added = json.loads(footers or "")
    return description._replace(shards=[shard | keys for shard, keys in zip(shards, added, strict=True)])


def holds_stored_ids(description: Description, shard: Mapping[str, Any]) -> bool:
    """Whether a shard's tokens are known to be the very ids that its file held."""
    if "preprocess" in description.options:
        return False
    is_only_ids = description.tokenizer is None or description.options["format"] in ("Megatron", "Tokens")
    # Text has the tokenizer's end tokens, and whatever a chat template wrote has labels.
    return is_only_ids or not (shard["holds_documents"] or shard["has_labels"])


def is_its_config(path: str, text: str, keys: Any, files: FileSystem) -> bool:
    """Whether the config in the file at `path` is that of such an export."""
    sources = keys.get("sources") if isinstance(keys, Mapping) else None
    if os.path.basename(path) != CONFIG or text.startswith(CONFIG_HEADER) or not isinstance(sources, Mapping):
        return False
    if not any(isinstance(item, Mapping) and item.get("format") == "prepared" for item in sources.values()):
        return False  # So no other config costs a request.
    claim = files.file(os.path.join(os.path.dirname(path), CLAIM))
    return claim is not None and claim.read(0, min(claim.size, 64)).startswith(b'{"config": ')


def upgraded_config(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The config of an export, with the keys that make its data mean what it meant to release 2."""

    def without_mmap(owner: Any) -> Any:
        if not (isinstance(owner, Mapping) and isinstance(storage := owner.get("storage"), Mapping)):
            return owner
        return {**owner, "storage": {key: value for key, value in storage.items() if key != "mmap"}}

    sources = {name: without_mmap(source) for name, source in keys["sources"].items()}
    return {"allow": list(ALLOWED), "vocab_size": ANY_ID, **without_mmap(keys), "sources": sources}
