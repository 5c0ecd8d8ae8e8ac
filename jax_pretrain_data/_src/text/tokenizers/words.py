"""Where words begin, for any vocabulary.

Vocabularies mark words in their own ways (`##`, `Ġ`, `▁`), and their decoders undo that. So each token is
decoded after a letter: it can continue a word if no space or punctuation comes between the two.
"""

import string
import unicodedata

import numpy as np

from jax_pretrain_data._src.text.tokenizers.encoder import Encoder

# Bits of an id's traits. Without them, every token is a word of its own.
JOINS_PREVIOUS, JOINS_NEXT = 2, 4


def word_traits(encoder: Encoder) -> np.ndarray:
    """For each id, whether its token can be in one word with the token before it, and with the one after."""
    letter = int(encoder.encode(["a"])[0][-1])
    skipped = len(encoder.decode([letter]))
    traits = np.zeros(encoder.vocab_size, np.uint8)
    for token in range(len(traits)):
        if text := encoder.decode([letter, token])[skipped:]:
            traits[token] = JOINS_PREVIOUS * _is_in_word(text[0]) | JOINS_NEXT * _is_in_word(text[-1])
    return traits


def _is_in_word(character: str) -> bool:
    """BERT's rule. Part of a character's bytes decodes to U+FFFD, which counts as a letter."""
    return not (
        character.isspace() or character in string.punctuation or unicodedata.category(character)[0] == "P"
    )
