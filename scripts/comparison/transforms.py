"""Transforms as users write them, which cases name by their import paths."""

from typing import Any

import grain
import numpy as np

Row = dict[str, Any]


class Noise(grain.transforms.RandomMap):
    def random_map(self, row: Row, rng: np.random.Generator) -> Row:
        return row | {"noise": row.get("noise", 0) + rng.integers(1000, size=3)}


class Count(grain.transforms.Map):
    def map(self, row: Row) -> Row:
        per_token = {"is_real": row["segment_ids"] > 0} if "segment_ids" in row else {}
        return row | per_token | {"fields": len(row)}


class Shorten(grain.transforms.RandomMap):
    """For `preprocess`."""

    def random_map(self, record: Row, rng: np.random.Generator) -> Row:
        return record | {"text": record["text"][: rng.integers(5, 50)]}
