"""`init`: prints a config that runs on some files or folders, with a comment on all that it assumes.

`init_files.py` finds each source's files, and `init_records.py` what they hold. This module proposes the
run's keys, tries them on the records that were read, and writes the YAML.
"""

import argparse
import collections
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console

from jax_pretrain_data._src.cli.init_files import Found, find_source, find_tokenizer, is_about_data
from jax_pretrain_data._src.cli.init_records import Kind, Source, look_at
from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import ConfigError, logger, prefixed
from jax_pretrain_data._src.storage import splits
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.options import ContentOptions, ImageTokens, Tokenizer
from jax_pretrain_data._src.text.records import encode_records
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer

# The kinds whose rows have the same fields, so that they can be mixed.
_TOKENS: set[Kind] = {"text", "token ids", "conversations", "conversations with images"}
_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}{{ eos_token }}{% endif %}{% for m in messages %}{{ m.role }}: "
    "{{ m.reasoning_content or '' }}{{ m.content or '' }}{{ m.tool_calls | tojson if m.tool_calls else '' }}"
    "{{ eos_token }}{% endfor %}{{ 'assistant: ' if add_generation_prompt else '' }}"
)
_LENGTH, _LONGEST = 2048, 32768


class _Config:
    """The keys of a run, and the comments to print above them, by their paths."""

    def __init__(self) -> None:
        self.keys: dict[str, Any] = {}
        self.notes = collections.defaultdict[tuple[str, ...], list[str]](list)
        self.is_ok = True

    def assume(self, key: str, value: Any, note: str) -> None:
        self.keys[key], self.notes[key,] = value, [note]


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    files, config = FileSystem(), _Config()
    config.assume("batch_size", 8, "Assumed. It counts the rows of all hosts together.")
    config.keys["sources"] = {}
    found = _find_sources(files, list(map(os.path.expanduser, arguments.paths)), config)
    beside = next(filter(None, (find_tokenizer(files, one) for one in found.values())), None)
    tokenizer = Tokenizer(path=arguments.tokenizer or beside or "bytes")
    encoder, sources = load_tokenizer(tokenizer, files), {}
    for name, one in found.items():
        with prefixed(f"{one.path[0]}: "):
            sources[name] = source = look_at(files, one, encoder)
        config.keys["sources"][name] = source.keys
        config.notes["sources", name] = [f"It holds {source.kind}.", *one.notes]
        config.notes |= {("sources", name, key): [note] for key, note in source.notes.items()}
    kinds = {source.kind for source in sources.values()}
    if len(kinds) > 1 and not kinds <= _TOKENS:
        raise ConfigError(
            "these paths give rows with different fields, so no run can mix them. Make a config for each:",
            *(f"  {found[name].path[0]}: {source.kind}" for name, source in sources.items()),
        )
    if arguments.tokenizer:
        config.keys["tokenizer"] = arguments.tokenizer
    elif beside and not kinds & {"images", "numbers"}:
        config.assume("tokenizer", beside, "Assumed, since it lies beside the data.")
    elif kinds - {"token ids", "masked sentences", "images", "numbers"}:
        config.assume("tokenizer", "bytes", "A stand-in. Name your model's: a Hub name, a folder or a file.")
    if kinds == {"numbers"}:
        config.notes["sources",].append("No text was found, so a row is one record's columns of numbers.")
    elif kinds <= _TOKENS | {"preference pairs"}:
        _propose_packing(config, sources, encoder, files)
    elif kinds & {"images", "images with captions"}:
        captions = [{"kind": "tokenize_text", "length": 77}] if "images with captions" in kinds else []
        transforms = [{"kind": "decode_image", "size": 224}, *captions, "normalize_image"]
        config.assume("transforms", transforms, "The sizes are assumed. Crops and flips are random.")
    if len(sources) > 1:
        config.notes["sources",].append("They are mixed by size, unless you add `weights`.")
    return {"ok": config.is_ok, "yaml": "\n".join(_lines(config.keys, config.notes))}


def _find_sources(files: FileSystem, paths: Sequence[str], config: _Config) -> dict[str, Found]:
    """A source for each path that is not held out. Files that differ only in their numbers are one."""
    notes = config.notes["sources",]
    # A shell's wildcard matches notes and held-out files too.
    if 0 < len(others := [path for path in paths if is_about_data(path) and files.file(path)]) < len(paths):
        notes.append(f"Left out, as no data by name: {', '.join(others)}.")
        paths = [path for path in paths if path not in others]
    mentioned = splits.splits_of(splits.below_shared_folder([path.rstrip("/") for path in paths]))
    held_out = [path for path, its in zip(paths, mentioned, strict=True) if its - {"train"}]
    if len(held_out) == len(paths):
        notes.append("By name this is held-out data. Evaluate on it, but do not train.")
    elif held_out:
        notes.append(f"Left out, as held out by name: {', '.join(held_out)}.")
        paths = [path for path in paths if path not in held_out]
    groups = collections.defaultdict(list)
    for path in dict.fromkeys(paths):
        groups[re.sub(r"[0-9]+|\.(bin|idx)$", "", path) if files.file(path) else (path,)].append(path)
    found: dict[str, Found] = {}
    for group in groups.values():
        words = re.findall(r"\w[\w-]*", os.path.basename(group[0].rstrip("/")).partition(".")[0])
        name = stem = words[0] if words else "data"
        while name in found:
            name = f"{stem}_{len(found) + 1}" if name == stem else f"{name}_"
        with prefixed(f"{group[0]}: "):
            found[name] = find_source(files, group)
    return found


def _propose_packing(
    config: _Config, sources: Mapping[str, Source], encoder: Encoder, files: FileSystem
) -> None:
    """Text is joined and cut anywhere. Records with answers stay whole, in rows as long as any seen."""
    kinds, image_tokens = {source.kind for source in sources.values()}, None
    if "conversations with images" in kinds:
        own = sorted((name for name in encoder.controls.ids if "image" in name.lower()), key=len)
        keys: dict[str, Any] = {"token": next(iter(own), "<mask>"), "count": 64}
        config.assume("image_tokens", keys, "Assumed. Give your model's placeholder, and its count an image.")
        image_tokens = ImageTokens(**keys)
    while True:
        try:
            tried = {name: _try(source, encoder, image_tokens) for name, source in sources.items()}
            break
        except ConfigError as error:
            if not _complete_tokenizer(config, encoder, missing=str(error).partition(":")[0]):
                raise
            encoder = load_tokenizer(Tokenizer(**config.keys["tokenizer"]), files)
    for name, encoded in tried.items():
        _report_problems(config, name, sources[name], encoded)

    whole = {name: encoded for name, encoded in tried.items() if encoded.labels is not None}
    if not whole:
        note = "Records are joined, and cut into rows. The length is assumed."
        config.assume("packing", {"method": "concat", "length": _LENGTH}, note)
    else:
        longest = max(int(encoded.lengths.max()) for encoded in whole.values())
        length = min(max(_LENGTH, 1 << (longest - 1).bit_length()), _LONGEST)
        packing = {"method": "best_fit", "length": length, "overlong": "drop"}
        if any(source.keys.keys() & {"pairs", "keep_columns"} for source in sources.values()):
            packing["max_segments"] = 32
        packing |= {"max_images": 8} if image_tokens else {}
        note = f"Records stay whole. The limits are assumed: the longest record seen has {longest:,} tokens."
        config.assume("packing", packing, note)
        config.notes["packing",].append(
            "A record that is over a limit is dropped, and `inspect` counts those."
        )
        for name in sources.keys() - whole.keys():
            sources[name].keys["packing"] = {"method": "concat"}
    images = [{"kind": "decode_image", "size": 224}, "normalize_image"] if image_tokens else []
    config.assume("transforms", ["next_token", *images], "Assumed: a model that predicts the next token.")


def _complete_tokenizer(config: _Config, encoder: Encoder, missing: str) -> bool:
    """Proposes a value for the tokenizer's key that an error names. Says whether there is one."""
    ends = [token for name, token in encoder.controls.ids.items() if re.search("(?i)end|eos|</s>", name)]
    key = missing.removeprefix("tokenizer.")
    value = {"chat_template": _TEMPLATE, "eos_id": min(ends, default=None)}.get(key)
    keys = own if isinstance(own := config.keys.get("tokenizer"), dict) else {"path": own}
    if value is None or key in keys:
        return False
    config.keys["tokenizer"] = keys | {key: value}
    config.notes["tokenizer", key] = ["Assumed, since the tokenizer has none. Give your model's."]
    return True


def _try(source: Source, encoder: Encoder, image_tokens: ImageTokens | None) -> Encoded:
    keys = source.keys
    kept, is_pairs = tuple(keys.get("keep_columns", ())), keys.get("pairs", False)
    options = ContentOptions(keep_columns=kept, pairs=is_pairs, image_tokens=image_tokens)
    return encode_records(source.records, encoder, keys.get("columns"), options)


def _report_problems(config: _Config, name: str, source: Source, encoded: Encoded) -> None:
    """Only the user can say whether such records are meant, so the config does not let them pass."""
    problems = [
        (place, f"{problem} If you mean it, add `allow: [{check}]`." if check in checks.NAMES else problem)
        for check, (place, problem) in encoded.findings.items()
    ]
    for place, bad in list(encoded.bad.items())[:1]:
        share = f"{len(encoded.bad)} of the {len(encoded.lengths)} records seen"
        problems.append((place, f"{bad} To skip bad records ({share}), add `bad_records: mask`."))
    for place, problem in problems:
        config.is_ok = False
        config.notes["sources", name].append(f"TO FIX: {source.locations[place]}: {problem}")
        logger.warning("The loader will refuse %s: %s", source.locations[place], problem)


def _lines(
    keys: Mapping[str, Any], notes: Mapping[tuple[str, ...], list[str]], parents: tuple[str, ...] = ()
) -> Iterator[str]:
    indent = "  " * len(parents)
    for key, value in keys.items():
        place = (*parents, key)
        yield from (f"{indent}# {_escaped(note)}" for note in notes.get(place, ()))
        if isinstance(value, dict) and (place[0] == "tokenizer" or (place[0] == "sources" and not place[2:])):
            yield f"{indent}{_flow(key)}:"
            yield from _lines(value, notes, place)
        elif isinstance(value, list) and len(_flow(value)) > 80:
            yield f"{indent}{key}:"
            yield from (f"{indent}  - {_flow(item)}" for item in value)
        else:
            yield f"{indent}{key}: {_flow(value)}"


def _flow(value: Any) -> str:
    r"""A value as YAML, on one line.

    >>> print(_flow({"text": ["no", "a: b\n", "data/a.txt", "1e3", 7, True]}))
    {text: ["no", "a: b\n", data/a.txt, "1e3", 7, true]}
    """
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_flow(key)}: {_flow(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    is_bare = re.compile(r"(?ai)(?!(yes|no|on|off|true|false|null)$)[a-z_/][\w./-]*").fullmatch
    return (
        value
        if isinstance(value, str) and is_bare(value)
        else _escaped(json.dumps(value, ensure_ascii=False))
    )


def _escaped(text: str) -> str:
    """Python's escapes are YAML's too. Without them, a name could end a comment or a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def show(result: dict[str, Any], console: Console) -> None:
    print(result["yaml"])
