"""transformers' chat templates. This module runs in the `transformers` venv."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import transformers

from benchmarks.timing import cpu_seconds, repeated


def rate(seconds: float, path: str, tokenizer: str, template: str, amount: int) -> float:
    def tokenise() -> float:
        for _ in _batches(path, tokenizer, template, 1000):
            pass
        return amount

    return repeated(tokenise, seconds, cpu_seconds)


def first_records(path: str, tokenizer: str, template: str, count: int) -> list[tuple[list[int], list[int]]]:
    """The ids and the mask of each."""
    batch = next(_batches(path, tokenizer, template, count))
    return list(zip(batch["input_ids"], batch["assistant_masks"], strict=True))


def _batches(path: str, tokenizer: str, template: str, size: int) -> Iterator[Any]:
    # `AutoTokenizer` loads more slowly, and drops the splitting of digits that tokenizer.json asks for.
    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(tokenizer)
    with open(path, encoding="utf-8") as lines:
        while batch := [json.loads(line)["messages"] for line in itertools.islice(lines, size)]:
            yield loaded.apply_chat_template(
                batch, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
            )
