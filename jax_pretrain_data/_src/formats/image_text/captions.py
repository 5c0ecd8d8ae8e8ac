"""Turns the JSON in an image's TSV row into texts and a label.

Captions are used as they are. Tags and class names are put into each of the prompt templates.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError, quoted, suggest
from jax_pretrain_data._src.storage.decoding import is_valid, open_text
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.text import limits
from jax_pretrain_data._src.text.limits import parse_json

# Evaluation takes the first, so it is the plainest. Changing this list changes batches.
TEMPLATES = (
    "an image of {}.",
    "{}.",
    "a picture of {}.",
    "a photograph of {}.",
    "this is {}.",
    "this image shows {}.",
    "a picture that shows {}.",
    "an example of {}.",
    "a typical example of {}.",
    "one more example of {}.",
    "a view of {}.",
    "a close view of {}.",
    "a partial view of {}.",
    "{}, seen in a picture.",
    "{} appears in this image.",
    "here you can see {}.",
    "the subject of this picture is {}.",
    "an image labelled {}.",
    "a picture from the category {}.",
    "a sharp image of {}.",
    "a grainy image of {}.",
    "a small picture of {}.",
    "a detailed picture of {}.",
    "an image in which {} is visible.",
)


def read_templates(file: File) -> tuple[str, ...]:
    """One template a line, with `{}` where the name goes."""
    templates = []
    with open_text(file) as text:
        for number, line in enumerate(iter(lambda: text.stream.readline(1 << 16), ""), 1):
            if line.strip() and not ("{}" in line and is_valid(line)):
                raise DataError(
                    f"{file.path} line {number}: got {quoted(line.strip())}, but a prompt must be UTF-8 "
                    "and have {} where the class's name goes."
                )
            if line.strip():
                templates.append(line.strip())
    if not templates:
        raise ConfigError(
            f"prompts: {file.path} is empty. Write one template a line, such as: a photo of {{}}."
        )
    return tuple(templates)


@dataclasses.dataclass(frozen=True)
class Captions:
    """Gives every text that an image may be trained with. `tokenize_text` picks among them."""

    class_sets: Mapping[str, int]
    templates: Sequence[str]  # none for bare names
    prepend_queries: bool

    def read(self, cell: str) -> tuple[list[str], int]:
        """The texts and the label, which is 0 unless the row has a class.

        >>> captions = Captions({"pets": 10, "birds": 5}, ["one {}."], prepend_queries=False)
        >>> captions.read('{"task": "classification", "source": "birds", "class_id": 2, "class_name": "owl"}')
        (['one owl.'], 13)
        """
        try:
            row = parse_json(cell)
        except (ValueError, RecursionError) as error:
            raise BadContent(
                f"{quoted(cell)} is not valid JSON ({error}). For bare captions, set text_format to plain."
            ) from None
        texts, label = self._content(row if isinstance(row, dict) else {}, cell)
        if self.prepend_queries and row.get("queries"):
            queries = " ".join(_strings(row, "queries"))
            _check_size(len(texts), len(texts) * len(queries))
            texts = [f"{queries} , {text}" for text in texts]
        return texts, label

    def _content(self, row: dict[str, Any], cell: str) -> tuple[list[str], int]:
        if row.get("captions") is not None:
            return _strings(row, "captions"), 0
        if row.get("tags") is not None:
            return self._prompts(_strings(row, "tags")), 0
        if row.get("task") == "classification":
            return self._prompts(_strings(row, "class_name")), self._label(row)
        raise BadContent(
            f'{quoted(cell)} must be a JSON object with "captions", "tags" or "task": "classification".'
        )

    def _prompts(self, names: list[str]) -> list[str]:
        if not self.templates:
            return names
        _check_size(len(self.templates) * len(names), len(self.templates) * sum(map(len, names)))
        names = [name.replace(",", "").replace("+", " ") for name in names]
        return [template.replace("{}", name) for template in self.templates for name in names]

    def _label(self, row: dict[str, Any]) -> int:
        source, class_id, first = row.get("source"), row.get("class_id"), 1
        for name, count in self.class_sets.items():
            if name == source:
                if type(class_id) is not int or not 0 <= class_id < count:
                    raise BadContent(
                        f'"class_id" is {quoted(class_id)}, but must be an integer from 0 to {count - 1}, '
                        f"since class_sets gives {name!r} {count} classes."
                    )
                return first + class_id
            first += count
        hint = f" {suggest(source, self.class_sets)}" if self.class_sets else ""
        raise BadContent(
            f'"source" is {quoted(source)}, which class_sets does not list, so its labels would collide '
            f"with others. Add it with its number of classes.{hint}"
        )


def _check_size(texts: int, characters: int) -> None:
    """Templates and queries multiply what a row stores."""
    if texts > limits.MAX_OBJECTS or characters > limits.MAX_RECORD_BYTES:
        raise BadContent(
            f"it stands for {texts:,} texts with {characters:,} characters, but the limit is "
            f"{limits.MAX_OBJECTS:,} and {limits.MAX_RECORD_BYTES:,}. Give it fewer or shorter ones."
        )


def _strings(row: dict[str, Any], key: str) -> list[str]:
    value = row.get(key)
    values: list[Any] = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(text, str) and is_valid(text) for text in values):
        raise BadContent(f'"{key}" is {quoted(value)}, but must be a text, or a list of one or more.')
    return values
