"""The upgrade steps of CHANGELOG.md, as edits of a config's keys. The working tree gets no other help.

Each function edits `keys` in place, and returns the name of the step that it took, or None.
"""

import os
import re
from typing import Any

import yaml

Keys = dict[str, Any]
ADDED_FIELDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
MODEL_VOCAB_SIZE = 70_001  # above every id in the data


def keep_defaults(keys: Keys) -> str | None:
    """Spells out a default that has changed, of which no refusal tells."""
    for transform in keys["transforms"]:
        if "image_tokens" in keys and transform["kind"] == "decode_image" and "crop" not in transform:
            transform["crop"] = "random"
            return "crop: random"
    return None


def follow(refusal: str, keys: Keys) -> str | None:
    """Does what a refusal says."""
    if found := re.search(r"add this to (?:the config|source '(.+)'):\nallow: (\[.*\])$", refusal):
        owner = keys["sources"][found[1]] if found[1] else keys
        owner = owner.get("source", owner)  # for rows that were packed beforehand
        owner["allow"] = yaml.safe_load(found[2])
        return f"allow: [{owner['allow'][-1]}]"
    if found := re.search(r"(?:stages\.(\d+)\.)?weights: it leaves out .*add to it:\n", refusal):
        owner = keys["stages"][int(found[1])] if found[1] else keys
        owner["weights"] |= yaml.safe_load(refusal[found.end() :])
        return "name: 0"
    if found := re.search(r"sources\.(.+?)\.classes: ", refusal):
        source = keys["sources"][found[1]]
        source["classes"] = sorted(os.listdir(source["path"]))
        return "classes"
    if "parse_special_tokens: false" in refusal:
        keys["tokenizer"]["parse_special_tokens"] = False
        return "parse_special_tokens: false"
    if "set `vocab_size`" in refusal:
        keys["vocab_size"] = MODEL_VOCAB_SIZE
        return "vocab_size"
    if "storage.mmap: " in refusal:
        del keys["storage"]["mmap"]
        return "no mmap"
    return None
