import hypothesis
import pytest
from hypothesis import strategies as st

from jax_pretrain_data import ConfigError
from jax_pretrain_data._src.loader.config import make_settings
from jax_pretrain_data._src.loader.find import next_rows_of
from jax_pretrain_data._src.loader.run import Run
from tests.support import numbered_documents

STEPS = 24


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    weights=st.tuples(*2 * [st.sampled_from([0, 0.01, 0.07, 1])]),
    change=st.integers(1, STEPS - 1),
    skip=st.sampled_from([0, 9]),
    regroup=st.sampled_from([1, 5]),
)
def test_a_sources_next_rows_are_those_that_tracing_every_step_finds(weights, change, skip, regroup):
    keys = {
        "sources": {name: numbered_documents([1, 5, 2, 8, 3, 7]) for name in ("common", "rare")},
        "weights": {"common": 1, "rare": weights[0]},
        "stages": [
            {"step": change, "skip": skip, "weights": {"common": 1, "rare": weights[1]}},
            {"step": 2 * STEPS, "weights": {"common": 0, "rare": 1}},
        ],
        "packing": {"method": "best_fit", "length": 8},
        "micro_batch": {"size": 1, "balance": "attention", "regroup": regroup},
        "batch_size": 4,
        "steps": STEPS,
    }
    run = Run(make_settings(keys))
    rows = [[n for n, row in enumerate(run.trace(step)) if row[0].source == "rare"] for step in range(STEPS)]
    for first in range(STEPS):
        if found := [(step, rows[step]) for step in range(first, STEPS) if rows[step]]:
            assert next_rows_of(run, "rare", first) == found[0]
        else:
            with pytest.raises(ConfigError, match="has no row at step"):
                next_rows_of(run, "rare", first)
