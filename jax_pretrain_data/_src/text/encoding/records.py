"""Turns records of any content into tokens."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import BadContent, run_error
from jax_pretrain_data._src.core.spec import fill_of
from jax_pretrain_data._src.text.columns import (
    Columns,
    Content,
    Record,
    candidates,
    holds_only_ids,
    recognise,
    renamed,
)
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.encoding.pairs import joined_sides, texts_of_pair
from jax_pretrain_data._src.text.encoding.placeholders import text_with_images, with_placeholders
from jax_pretrain_data._src.text.encoding.plain_text import encode_if_plain
from jax_pretrain_data._src.text.encoding.texts import RecordText, RecordTokens, encode_texts, text_of
from jax_pretrain_data._src.text.images import find_images
from jax_pretrain_data._src.text.kept import kept_of_record, widest, without_kept
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES, TOO_LARGE
from jax_pretrain_data._src.text.reading import AS_USUAL, Reading
from jax_pretrain_data._src.text.stored_ids import ids_of_records
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder

_NO_TOKENS = np.zeros(0, np.int32)
_STRAY_SHARE = 0.05

_Parsed = RecordTokens | list[RecordText] | BadContent  # A pair has two texts.


def encode_records(
    records: Sequence[Record | BadContent],
    encoder: Encoder | None,
    columns: Columns = None,
    reading: Reading = AS_USUAL,
) -> Encoded:
    """The records' tokens, and why the bad ones have none. All text is encoded in one parallel call."""
    is_usual = not (reading.keep_columns or reading.pairs)
    if is_usual and encoder and (plain := encode_if_plain(records, encoder, columns, reading)):
        return plain
    if columns:
        records = [renamed(record, columns) for record in records]
    if is_usual and (tokenised := all_tokenised(records, columns, reading)):
        with contextlib.suppress(BadContent):  # Going through them one by one finds which.
            return ids_of_records(tokenised)
    kinds = candidates(columns)
    parsed, found = [], {}
    with checks.holding() as held:
        for place, record in enumerate(records):
            parsed.append(_parse(record, kinds, encoder, reading))
            if held:
                found[place] = held.copy()
                held.clear()
    documents = {
        place for place, item in enumerate(parsed) if isinstance(item, list) and item[0].trained is None
    }
    # Web text and code hold a few documents that really are messages as JSON.
    _pass_strays("unparsed_text", [found[place] for place in documents.intersection(found)], len(records))
    if not reading.pairs:  # "Good morning" may be answered with "Good morning to you", but hardly twice.
        _pass_strays("repeated_prompt", list(found.values()), len(records))
    texts = [text for item in parsed if isinstance(item, list) for text in item]
    encoded = iter(encode_texts(texts, encoder) if encoder else ())
    items = [
        _finish(record, item, encoded, encoder, reading) for record, item in zip(records, parsed, strict=True)
    ]
    bad = {place: item for place, item in enumerate(items) if isinstance(item, BadContent)}
    tokens = [RecordTokens(_NO_TOKENS) if isinstance(item, BadContent) else item for item in items]
    labels = None
    if any(item.labels is not None for item in tokens):
        labels = np.concatenate([item.ids if item.labels is None else item.labels for item in tokens])
    # Going backwards leaves the first of each check.
    findings = {
        check: (place, problem)
        for place in reversed(found)
        if place not in bad
        for check, problem in found[place].items()
    }
    stored = (place for place, item in enumerate(parsed) if isinstance(item, RecordTokens))
    bare = (place for place in stored if tokens[place].labels is None and len(tokens[place].ids))
    lengths = np.array([len(item.ids) for item in tokens], np.int64)
    return Encoded(
        lengths,
        np.concatenate([_NO_TOKENS, *(item.ids for item in tokens)]),
        labels,
        bad,
        are_documents=len(documents) + sum(isinstance(item, BadContent) for item in parsed) == len(records),
        per_token=_joined_fields([item.per_token for item in tokens], lengths),
        per_record=_joined_fields([item.per_record for item in tokens], np.ones_like(lengths)),
        first_bare=next(bare, None),
        findings=findings,
    )


def _pass_strays(check: checks.Check, of_records: list[checks.Findings], record_count: int) -> None:
    """Takes back a check's findings if they are too few to come from how the data was written."""
    found = [findings for findings in of_records if check in findings]
    if len(found) < _STRAY_SHARE * record_count:
        for findings in found:
            del findings[check]


def _joined_fields(of_records: list[Mapping[str, np.ndarray]], counts: np.ndarray) -> dict[str, np.ndarray]:
    """Record i has `counts[i]` values of each field that it has."""
    joined, bounds = {}, running_total(counts).tolist()
    for name in dict.fromkeys(name for fields in of_records for name in fields):
        present = {place: fields[name] for place, fields in enumerate(of_records) if name in fields}
        joined[name] = np.full(bounds[-1], fill_of(name), widest(one.dtype for one in present.values()))
        for place, values in present.items():
            joined[name][bounds[place] : bounds[place + 1]] = values
    return joined


def all_tokenised(
    records: Sequence[Record | BadContent], columns: Columns = None, reading: Reading = AS_USUAL
) -> list[Record]:
    """`records` if every one of them holds token ids, else nothing."""
    found = [one for one in records if not isinstance(one, BadContent) and one.get("input_ids") is not None]
    is_all = len(found) == len(records) and holds_only_ids(set().union(*found), columns, reading)
    return found if is_all else []


def _parse(
    record: Record | BadContent, kinds: list[Content], encoder: Encoder | None, reading: Reading
) -> _Parsed:
    if isinstance(record, BadContent):
        return record
    record = without_kept(record, reading.keep_columns)
    try:
        illustrated = find_images(record, kinds, reading)
        if (kind := None if reading.pairs or illustrated else recognise(record, kinds)) is Content.IDS:
            if reading.train_on == "last":
                raise BadContent(
                    "it holds token ids, in which `train_on: last` cannot find the answers. Remove that key, "
                    "and say what is trained in `labels`."
                )
            stored = ids_of_records([record])
            return RecordTokens(stored.ids, stored.labels, stored.per_token, stored.per_record)
        if encoder is None:
            raise run_error("tokenizer: the data holds text, so this key is required. Set tokenizer.path.")
        if kind:
            texts = [text_of(record, kind, encoder, reading)]
        elif illustrated:
            texts = [text_with_images(illustrated, encoder, reading)]
        else:
            texts = texts_of_pair(record, encoder, reading)
    except BadContent as problem:
        return problem.with_traceback(None)
    is_too_large = any(len(text.text) > MAX_RECORD_BYTES for text in texts)
    return BadContent(f"{TOO_LARGE}. Split it.") if is_too_large else texts


def _finish(
    record: Record | BadContent,
    parsed: _Parsed,
    encoded: Iterator[RecordTokens],
    encoder: Encoder | None,
    reading: Reading,
) -> RecordTokens | BadContent:
    """`encoded` gives the tokens of the record's texts next."""
    if isinstance(parsed, BadContent):
        return parsed
    assert not isinstance(record, BadContent)
    try:
        if isinstance(parsed, list):
            parsed = joined_sides(next(encoded), next(encoded)) if reading.pairs else next(encoded)
        if parsed.images and reading.image_tokens and encoder:
            parsed = with_placeholders(parsed, reading.image_tokens, encoder)
        if not reading.keep_columns:
            return parsed
        per_token, per_record = kept_of_record(record, reading.keep_columns, len(parsed.ids))
    except BadContent as problem:
        return problem.with_traceback(None)
    return parsed._replace(
        per_token={**parsed.per_token, **per_token}, per_record={**parsed.per_record, **per_record}
    )
