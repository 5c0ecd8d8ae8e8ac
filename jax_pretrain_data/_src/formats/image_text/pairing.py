"""Finds which text file goes with which image file."""

import collections
import os
import re
from collections.abc import Sequence

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.storage.file import File

_SIDE_WORD = re.compile(
    r"(?<![a-z])(?:(?P<image>images?|imgs?)|(?P<text>texts?|captions?))(?![a-z])", re.IGNORECASE
)


def pair_by_name(found: Sequence[File]) -> list[tuple[File, File]]:
    """(images, texts), in the order of the image files.

    Partners' paths differ only where one has a word for images and the other a word for text.
    """
    alike = collections.defaultdict(list)
    for file in found:
        alike[_SIDE_WORD.sub("\0", os.path.normpath(file.path))].append(file)
    texts = {}
    for group in alike.values():
        if len(group) == 1:
            raise _unpaired(f"{group[0].path} has no partner")
        sides = [
            [word.lastgroup for word in _SIDE_WORD.finditer(os.path.normpath(one.path))] for one in group
        ]
        first_is = {ours for ours, theirs in zip(sides[0], sides[1], strict=True) if ours != theirs}
        if len(group) > 2 or len(first_is) != 1:
            raise _unpaired(f"{', '.join(file.path for file in group)} are not one image and one text file")
        images, text = group if first_is == {"image"} else group[::-1]
        texts[images.path] = text
    return [(file, texts[file.path]) for file in found if file.path in texts]


def _unpaired(problem: str) -> ConfigError:
    return ConfigError(
        f"path: {problem}. Partners' paths differ only in the word 'image' or 'text', like image-0.tsv and "
        "text-0.tsv. Add or rename files, or give the image files in `path` and the others in `text_path`."
    )
