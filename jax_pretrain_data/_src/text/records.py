"""Turns a list of records into tokens, whatever they hold.

`encode_records` makes three passes: it reads each record into texts (`_read`), tokenises all the texts at
once, and finishes each record from its tokens (`_finish`). A bad record gets no tokens, and spoils no other.
Records that are all plain text, or all token ids, take short cuts with the same result.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import BadContent, run_error
from jax_pretrain_data._src.core.spec import fill_of
from jax_pretrain_data._src.storage.decoding import is_valid
from jax_pretrain_data._src.text.columns import (
    Columns,
    Content,
    Record,
    candidates,
    holds_only_ids,
    recognise,
    renamed,
    worth_reading,
)
from jax_pretrain_data._src.text.encoded import Encoded, RecordTokens
from jax_pretrain_data._src.text.images import Sizes, find_images, text_with_images, with_placeholders
from jax_pretrain_data._src.text.keep_columns import (
    kept_of_record,
    other_shape,
    type_of,
    widest,
    without_kept,
)
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES, TOO_LARGE
from jax_pretrain_data._src.text.options import AS_USUAL, ContentOptions
from jax_pretrain_data._src.text.pairs import joined_sides, texts_of_pair
from jax_pretrain_data._src.text.stored_ids import ids_of_records
from jax_pretrain_data._src.text.texts import suspects, text_of
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizing import RecordText, is_long, tokenize

_NO_TOKENS = np.zeros(0, np.int32)
_STRAY_SHARE = 0.05

_Read = (
    list[RecordText] | RecordTokens | BadContent
)  # A pair has two texts, and stored ids are tokens at once.


def encode_records(
    records: Sequence[Record | BadContent],
    encoder: Encoder | None,
    columns: Columns = None,
    options: ContentOptions = AS_USUAL,
    image_sizes: Sequence[Sizes] = (),
) -> Encoded:
    """The records' tokens, and why the bad ones have none. `image_tokens.native` needs `image_sizes`."""
    is_usual = not (options.keep_columns or options.pairs)
    if is_usual and encoder and (plain := encode_if_plain(records, encoder, columns, options)):
        return plain
    if columns:
        records = [renamed(record, columns) for record in records]
    if is_usual and (tokenised := all_tokenised(records, columns, options)):
        with contextlib.suppress(BadContent):  # Going through them one by one finds which.
            return ids_of_records(tokenised)

    kinds, read, findings = candidates(columns), [], {}
    with checks.holding() as held:
        for place, record in enumerate(records):
            read.append(_read(record, kinds, encoder, options))
            if held:
                findings[place] = held.copy()
                held.clear()
    documents = {
        place for place, item in enumerate(read) if isinstance(item, list) and item[0].trained is None
    }
    # Web text and code hold a few documents that really are messages as JSON.
    _pass_strays("unparsed_text", [findings[place] for place in documents & findings.keys()], len(records))
    if not options.pairs:  # "Good morning" may be answered with "Good morning to you", but hardly twice.
        _pass_strays("repeated_prompt", list(findings.values()), len(records))

    texts = [text for item in read if isinstance(item, list) for text in item]
    tokens = iter(tokenize(texts, encoder) if encoder else ())
    finished = [
        _finish(record, item, tokens, encoder, options, sizes)
        for record, item, sizes in zip(records, read, image_sizes or [()] * len(read), strict=True)
    ]
    encoded = _joined(_of_usual_shape(finished, options.keep_columns))
    bare = (
        place for place, item in enumerate(read) if isinstance(item, RecordTokens) and item.labels is None
    )
    return encoded._replace(
        are_documents=len(documents) + sum(isinstance(item, BadContent) for item in read) == len(records),
        first_bare=next((place for place in bare if encoded.lengths[place]), None),
        findings={
            check: (place, problem)
            for place in reversed(findings)  # Going backwards leaves the first of each check.
            if place not in encoded.bad
            for check, problem in findings[place].items()
        },
    )


def _read(
    record: Record | BadContent, kinds: list[Content], encoder: Encoder | None, options: ContentOptions
) -> _Read:
    if isinstance(record, BadContent):
        return record
    record = without_kept(record, options.keep_columns)
    try:
        with_images = find_images(record, kinds, options)
        if (kind := None if options.pairs or with_images else recognise(record, kinds)) is Content.IDS:
            if options.train_on == "last":
                raise BadContent(
                    "it holds token ids, in which `train_on: last` cannot find the answers. Remove that key, "
                    "and say what is trained in `labels`."
                )
            stored = ids_of_records([record])
            return RecordTokens(stored.ids, stored.labels, stored.per_token, stored.per_record)
        if encoder is None:
            raise run_error("tokenizer: the data holds text, so this key is required. Set tokenizer.path.")
        if kind:
            texts = [text_of(record, kind, encoder, options)]
        elif with_images:
            texts = [text_with_images(with_images, encoder, options)]
        else:
            texts = texts_of_pair(record, encoder, options)
    except BadContent as problem:
        return problem.with_traceback(None)
    is_too_large = any(len(text.text) > MAX_RECORD_BYTES for text in texts)
    return BadContent(f"{TOO_LARGE}. Split it.") if is_too_large else texts


def _finish(
    record: Record | BadContent,
    item: _Read,
    tokens: Iterator[RecordTokens],
    encoder: Encoder | None,
    options: ContentOptions,
    image_sizes: Sizes,
) -> RecordTokens | BadContent:
    """A record's final tokens. `tokens` gives those of its texts next."""
    if isinstance(item, BadContent):
        return item
    assert not isinstance(record, BadContent)
    try:
        if isinstance(item, list):
            item = joined_sides(next(tokens), next(tokens)) if options.pairs else next(tokens)
        if item.images and options.image_tokens and encoder:
            item = with_placeholders(item, options.image_tokens, encoder, image_sizes)
        if not options.keep_columns:
            return item
        per_token, per_record = kept_of_record(record, options.keep_columns, len(item.ids))
    except BadContent as problem:
        return problem.with_traceback(None)
    return item._replace(
        per_token={**item.per_token, **per_token}, per_record={**item.per_record, **per_record}
    )


def _pass_strays(check: checks.Check, of_records: list[checks.Findings], record_count: int) -> None:
    """Takes back a check's findings if they are too few to come from how the data was written."""
    found = [findings for findings in of_records if check in findings]
    if len(found) < _STRAY_SHARE * record_count:
        for findings in found:
            del findings[check]


def _of_usual_shape(
    items: list[RecordTokens | BadContent], names: Sequence[str]
) -> list[RecordTokens | BadContent]:
    """Makes those records bad in which a kept column has another shape than in most."""
    for name in names:
        types = {
            place: type_of(item.per_token[name])
            for place, item in enumerate(items)
            if isinstance(item, RecordTokens) and len(item.per_token.get(name, ()))
        }
        shapes = collections.Counter(dtype.shape for dtype in types.values())
        for place, dtype in types.items() if len(shapes) > 1 else ():
            if dtype.shape != (usual := shapes.most_common(1)[0][0]):
                items[place] = BadContent(other_shape(name, dtype, np.dtype((bool, usual))))
    return items


def _joined(items: list[RecordTokens | BadContent]) -> Encoded:
    tokens = [RecordTokens(_NO_TOKENS) if isinstance(item, BadContent) else item for item in items]
    lengths, labels = np.array([len(item.ids) for item in tokens], np.int64), None
    if any(item.labels is not None for item in tokens):
        labels = np.concatenate([item.ids if item.labels is None else item.labels for item in tokens])
    return Encoded(
        lengths,
        np.concatenate([_NO_TOKENS, *(item.ids for item in tokens)]),
        labels,
        bad={place: item for place, item in enumerate(items) if isinstance(item, BadContent)},
        per_token=_joined_fields([item.per_token for item in tokens], lengths),
        per_record=_joined_fields([item.per_record for item in tokens], np.ones_like(lengths)),
    )


def _joined_fields(of_records: list[Mapping[str, np.ndarray]], counts: np.ndarray) -> dict[str, np.ndarray]:
    """Joins records' fields, with a default where one is absent. Record i has `counts[i]` values."""
    joined, bounds = {}, running_total(counts).tolist()
    for name in dict.fromkeys(name for fields in of_records for name in fields):
        present = {place: fields[name] for place, fields in enumerate(of_records) if name in fields}
        if not (present := {place: values for place, values in present.items() if len(values)}):
            continue  # An empty list says neither its type nor its shape.
        dtype = widest(map(type_of, present.values()))
        joined[name] = np.full((bounds[-1], *dtype.shape), fill_of(name), dtype.base)
        for place, values in present.items():
            joined[name][bounds[place] : bounds[place + 1]] = values
    return joined


# Short cuts


def encode_if_plain(
    records: Sequence[Any], encoder: Encoder, columns: Columns, options: ContentOptions = AS_USUAL
) -> Encoded | None:
    """What `encode_records` gives for records of sound text alone, or None if any needs a closer look."""
    if set(map(type, records)) != {dict} or encoder.options.parse_special_tokens:
        return None
    stored = (columns or {}).get("text", "text")
    deciding = worth_reading(set().union(*records), columns, options)
    if Content.TEXT not in candidates(columns) or deciding != [stored]:
        return None
    texts = [record.get(stored) for record in records]
    if set(map(type, texts)) != {str} or is_long(max(texts, key=len)) or not all(map(is_valid, texts)):
        return None
    if suspects(texts, encoder):
        return None
    encoded = encoder.encode_aliased(texts)
    before, after = (np.array(ends, np.int32) for ends in encoder.document_ends)
    with_ends = [np.concatenate([after, before])] * (2 * len(encoded) + 1)
    with_ends[0], with_ends[1::2], with_ends[-1] = before, encoded, after
    lengths = len(before) + np.fromiter(map(len, encoded), np.int64, len(encoded)) + len(after)
    return Encoded(lengths, np.concatenate(with_ends, dtype=np.int32), are_documents=True)


def all_tokenised(
    records: Sequence[Record | BadContent], columns: Columns = None, options: ContentOptions = AS_USUAL
) -> list[Record]:
    """`records` if every one of them holds token ids, else nothing."""
    found = [
        item for item in records if not isinstance(item, BadContent) and item.get("input_ids") is not None
    ]
    is_all = len(found) == len(records) and holds_only_ids(set().union(*found), columns, options)
    return found if is_all else []
