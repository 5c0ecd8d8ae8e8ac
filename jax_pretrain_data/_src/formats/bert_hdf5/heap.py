"""Finds objects in HDF5's global heap, where variable-length rows are stored.

The heap is made of collections. In 8-byte words, a collection is a signature and its size, then objects:
each an index in the low 16 bits of a word, a size in bytes, and data padded to whole words.
Index 0 is the free space at the end.
"""

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel

_INDICES = 1 << 16


@kernel
def find_objects(
    words: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    collections: np.ndarray,
    indices: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """The int64 word at which each object's data begins, or -1 unless it is there and has its size.

    Collection c is `words[starts[c] : stops[c]]`. `collections`, one for each object, must ascend.
    """
    found, places, walked = np.full(len(indices), -1), np.full(_INDICES, -1), -1
    for i in range(len(indices)):
        start, stop = starts[collections[i]], stops[collections[i]]
        if collections[i] != walked:
            walked, at = collections[i], start + 4
            while at <= stop and words[at - 2] % _INDICES and 0 <= words[at - 1] <= 8 * (stop - at):
                places[words[at - 2] % _INDICES] = at
                at += (words[at - 1] + 7) // 8 + 2
        # What earlier collections left in `places` lies before `start`.
        if indices[i] < _INDICES and places[indices[i]] > start and words[places[indices[i]] - 1] == sizes[i]:
            found[i] = places[indices[i]]
    return found
