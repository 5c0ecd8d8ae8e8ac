"""A short cut for records that are nothing but sound text, which checks them all at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.storage.contents.decoding import is_valid
from jax_pretrain_data._src.text.columns import Columns, Content, candidates, worth_reading
from jax_pretrain_data._src.text.content_checks import suspects
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.encoding.long_texts import is_long
from jax_pretrain_data._src.text.reading import AS_USUAL, Reading
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder


def encode_if_plain(
    records: Sequence[Any], encoder: Encoder, columns: Columns, reading: Reading = AS_USUAL
) -> Encoded | None:
    """What `encode_records` gives, or None unless no record needs a look of its own."""
    if set(map(type, records)) != {dict} or encoder.options.parse_special_tokens:
        return None
    stored = (columns or {}).get("text", "text")
    deciding = worth_reading(set().union(*records), columns, reading)
    if Content.TEXT not in candidates(columns) or deciding != [stored]:
        return None
    texts = [record.get(stored) for record in records]
    if set(map(type, texts)) != {str} or is_long(max(texts, key=len)) or not all(map(is_valid, texts)):
        return None
    if suspects(texts, encoder):
        return None
    parts = encoder.encode_as_any_integers(texts)
    before, after = (np.array(ends, np.int32) for ends in encoder.document_ends)
    with_ends = [np.concatenate([after, before])] * (2 * len(parts) + 1)
    with_ends[0], with_ends[1::2], with_ends[-1] = before, parts, after
    lengths = len(before) + np.fromiter(map(len, parts), np.int64, len(parts)) + len(after)
    return Encoded(lengths, np.concatenate(with_ends, dtype=np.int32), are_documents=True)
