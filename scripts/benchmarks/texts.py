"""Varied text with no repeats, since repeats flatter a tokenizer's cache of words."""

import itertools
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from benchmarks.corpora import real_data


def topics(characters: int) -> tuple[str, str]:
    """English and code, which have so many characters between them."""
    articles = real_data("text/wikipedia.txt").read_text(encoding="utf-8").splitlines()
    english = _distinct(itertools.chain(articles, _docstring_paragraphs()), characters // 2)
    return english, _distinct(_code_lines(), characters // 2)


def documents(characters: int, lengths: tuple[int, ...]) -> Iterator[list[str]]:
    """For each length, the same text cut into shuffled documents."""
    english, code = topics(characters)
    for length in lengths:
        cut = [text[at : at + length] for text in (english, code) for at in range(0, len(text), length)]
        random.Random(0).shuffle(cut)
        yield cut


def _distinct(lines: Iterator[str], characters: int) -> str:
    """That much text, in which no line differs from another only by its indentation."""
    kept, total = {}, 0
    for line in lines:
        if line.strip() not in kept:
            kept[line.strip()] = line
            total += len(line) + 1
        if total >= characters:
            return "\n".join(kept.values())
    raise SystemExit(f"The installed packages hold only {total:,} such characters. Install the dev extra.")


def _sources() -> Iterator[list[str]]:
    """Each installed module, cut at its triple quotes: code, a docstring, code, and so on."""
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(paths)
    for path in paths:
        yield path.read_text(encoding="utf-8", errors="replace").split('"""')


def _docstring_paragraphs() -> Iterator[str]:
    for pieces in _sources():
        for docstring in pieces[1::2]:
            yield from (" ".join(block.split()) for block in docstring.split("\n\n") if ">>>" not in block)


def _code_lines() -> Iterator[str]:
    for pieces in _sources():
        yield from "".join(pieces[0::2]).splitlines()
