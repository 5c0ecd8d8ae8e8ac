"""The config of an export, and the small files that it names."""

import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from jax_pretrain_data._src.derived.export_schema import CONFIG_HEADER
from jax_pretrain_data._src.formats.prepared.source import KEYS_THAT_STAY
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.prepare.export_folder import EXCLUDE_FOLDER, TOKENIZER_FOLDER
from jax_pretrain_data._src.storage.writing import CONFIG

_SECRETS = ("access_key_id", "secret_access_key")


def exported_config(keys: Mapping[str, Any], run: Run, folders: Mapping[str, str]) -> dict[str, bytes]:
    """Files by their path in the export. The last is `config.yaml`."""
    config = dict(keys)
    files: dict[str, bytes] = {}
    config.pop("cache", None)
    if run.settings.vocab_size:  # It has room for the ids of a `preprocess` key, which is gone.
        config["vocab_size"] = run.settings.vocab_size
    if folders.keys() == keys["sources"].keys():  # Otherwise the sources that stay behind need them.
        config.pop("storage", None)
        config.pop("cache_dir", None)
    lists: dict[str, str] = {}
    config["sources"] = sources = {name: dict(source) for name, source in keys["sources"].items()}
    for name, source in sources.items():
        if isinstance(path := source.get("exclude"), str):
            if path not in lists and (file := run.context.files.file(os.path.expanduser(path))):
                lists[path] = f"{EXCLUDE_FOLDER}/{len(lists)}-{file.name}"
                files[lists[path]] = file.read(0, file.size)
            source["exclude"] = f"${{config}}/{lists.get(path)}"
        if name in folders:
            stay = KEYS_THAT_STAY - {"path", "storage", "cache_dir"}
            sources[name] = {"format": "prepared", "path": f"${{config}}/{folders[name]}"}
            sources[name] |= {key: value for key, value in source.items() if key in stay}
    for owner in (config, *sources.values()):
        if owner.get("storage"):
            owner["storage"] = {key: value for key, value in owner["storage"].items() if key not in _SECRETS}
    if encoder := run.context.encoder:
        config["tokenizer"] = tokenizer = dict(keys["tokenizer"])
        saved = {f"{TOKENIZER_FOLDER}/{name}": content for name, content in encoder.saved_files().items()}
        if saved:
            tokenizer["path"] = f"${{config}}/{next(iter(saved))}"
            tokenizer.pop("revision", None)
        if encoder.given_template:
            tokenizer["chat_template"] = encoder.given_template
        files |= saved
    return files | {
        CONFIG: (CONFIG_HEADER + yaml.dump(config, Dumper=_Dumper, sort_keys=False, width=110)).encode()
    }


class _Dumper(yaml.SafeDumper):
    """It quotes all text but plain words, since we read more spellings as numbers than PyYAML does."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_word = re.fullmatch(r"[A-Za-z_][\w./-]*", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
