"""Turns the markers that a template writes into each image's tokens.

An image is tokenised with its framing and one placeholder, which is then repeated among the ids.
"""

import bisect
import functools
from collections.abc import Sequence

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent, quoted, run_error
from jax_pretrain_data._src.core.spec import IGNORE, IMAGE_COUNT, IMAGE_MARKS
from jax_pretrain_data._src.text.encoding.long_texts import encode_if_long
from jax_pretrain_data._src.text.encoding.texts import RecordText, RecordTokens, conversation_of, rendered
from jax_pretrain_data._src.text.images import Illustrated
from jax_pretrain_data._src.text.reading import ImageTokens, Reading
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder

_MOST_PLACEHOLDERS = 1 << 26  # in one record, which is as many tokens as a text may have


def text_with_images(found: Illustrated, encoder: Encoder, reading: Reading) -> RecordText:
    keys, count = reading.image_tokens, len(found.images)
    assert keys is not None
    if count * keys.count > _MOST_PLACEHOLDERS:
        raise BadContent(f"its {count:,} images take over {_MOST_PLACEHOLDERS:,} tokens. Split it.")
    if found.is_doubtful:
        checks.report(
            "images_in_answers",
            "its only <image> markers are in answers, where they may be text, and its prompt would have no "
            "image. Write a marker in the prompt, or a part of type 'image', for each image.",
        )
    marker = keys.marker or keys.token
    turns = conversation_of(found.record, found.kind)._replace(image_marker=marker if count else "")
    text = rendered(turns, encoder, reading)
    if not count:
        return text
    written, framed = map(encoder.controls.mark, (marker, keys.before + keys.token + keys.after))
    between = text.text.split(written)
    if len(between) != count + 1:
        raise BadContent(
            f"it has {count:,} images, but the chat template writes {quoted(marker)} {len(between) - 1:,} "
            "times. Move them to turns that may have images, or correct image_tokens.marker."
        )
    starts = (np.cumsum([len(part) + len(written) for part in between[:-1]]) - len(written)).tolist()

    def moved(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        growth = len(framed) - len(written)
        return [
            (
                start + growth * bisect.bisect_left(starts, start),
                stop + growth * bisect.bisect_left(starts, stop),
            )
            for start, stop in spans
        ]

    whole, images = framed.join(between), [(start, start + len(written)) for start in starts]
    return RecordText(
        whole, moved(text.trained or ()), False, encode_if_long(whole, encoder), images=moved(images)
    )


def with_placeholders(tokens: RecordTokens, keys: ImageTokens, encoder: Encoder) -> RecordTokens:
    assert tokens.labels is not None
    (places,) = np.nonzero(tokens.ids == _id_of(keys.token, encoder))
    if len(places) != len(tokens.images):
        raise BadContent(
            f"it has {len(tokens.images):,} images, but {quoted(keys.token)} comes {len(places):,} times "
            "among its tokens. Remove it from the text."
        )
    repeats, labels = np.ones(len(tokens.ids), np.int64), tokens.labels.copy()
    repeats[places] = keys.count
    for start, stop in tokens.images:
        labels[start:stop] = IGNORE
    ids, grown = tokens.ids.repeat(repeats), (keys.count - 1) * np.arange(len(places))
    spans = np.array(tokens.images) + np.stack([grown, grown + keys.count - 1], axis=1)
    return RecordTokens(
        ids,
        labels.repeat(repeats),
        {IMAGE_MARKS: _marks(len(ids), spans, places + grown, keys.count)},
        {IMAGE_COUNT: np.array([len(places)], np.int32)},
    )


def _marks(length: int, spans: np.ndarray, firsts: np.ndarray, count: int) -> np.ndarray:
    """A mark for each of a record's tokens, which says what it is to the record's images.

    A mark is 0 in text. Its lowest bit says that no cut may fall before the token. The other bits number the
    placeholders from 1, with `count` numbers for each image. `spans` has each image's tokens with their
    framing, and `firsts` its first placeholder.

    >>> _marks(6, np.array([[1, 5]]), np.array([2]), 2).tolist()
    [0, 0, 3, 5, 1, 0]
    """
    marks = np.zeros(length, np.int32)
    marks[(firsts[:, None] + np.arange(count)).reshape(-1)] = 2 * np.arange(1, len(firsts) * count + 1)
    for start, stop in spans.tolist():
        marks[start + 1 : stop] |= 1
    return marks


@functools.lru_cache(maxsize=1)
def _id_of(token: str, encoder: Encoder) -> int:
    (ids,) = encoder.encode([encoder.controls.mark(token)], marked=True)
    if len(ids) != 1:
        raise run_error(
            f"image_tokens.token: {encoder.options.path} makes {len(ids)} tokens of {quoted(token)}. Name "
            "one of its special tokens."
        )
    return int(ids[0])
