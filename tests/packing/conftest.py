import numpy as np
import pytest


@pytest.fixture(scope="session")
def wikipedia_counts(real_data):
    """How many of Wikipedia's BERT sequences have each length from 0 to 512."""
    lengths, counts = np.loadtxt(
        real_data / "lengths/wikipedia_histogram.csv", np.int64, delimiter=",", skiprows=1, unpack=True
    )
    return np.bincount(lengths, counts).astype(np.int64)
