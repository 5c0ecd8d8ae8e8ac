import json
import pickle
import shutil

import grain
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats.megatron import order
from tests.support import DATA, assert_same_batch, joined, numbered_documents, segments, write_corpus

CASES = {case["name"]: case["source"] for case in json.loads((DATA / "megatron/cases.json").read_text())}
FIELDS = {
    "input_ids": "tokens",
    "targets": "labels",
    "loss_weights": "loss_mask",
    "positions": "position_ids",
    "dataset_ids": "dataset_id",
}


@pytest.fixture(autouse=True)
def beside_the_vectors(monkeypatch):
    monkeypatch.chdir(DATA / "megatron")


def blend(case="blend_two", **keys):
    return jpd.sources.MegatronBlend(**CASES[case] | keys)


def loader(source, batch_size=16, **keys):
    return jpd.Loader(sources={"data": source}, batch_size=batch_size, **keys)


def everything(source):
    return loader(source, len(source)).batch(0)


def assert_matches(rows, case, items=slice(None)):
    expected = np.load(f"{case}.npz")
    for ours, theirs in FIELDS.items():
        np.testing.assert_array_equal(rows[ours], expected[theirs][items], ours)


@pytest.mark.parametrize("case", CASES)
def test_every_item_is_megatrons(case):
    config = {"sources": {"data": {"format": "megatron_blend", **CASES[case]}}, "batch_size": 16, "seed": 9}
    rows = joined(jpd.Loader.from_config(config))
    assert_matches({name: field[rows["row_mask"]] for name, field in rows.items()}, case)


@pytest.mark.parametrize(
    "case", ["last_epoch_separate", "empty_sequences_both_flags", "no_weights", "v010_blend"]
)
def test_the_order_does_not_depend_on_the_pieces_that_the_index_is_built_and_read_in(case, limits):
    limits(blend_page_items=5, blend_chunk=7)
    assert_matches(everything(blend(case)), case)


@pytest.mark.parametrize("size", [0, 1, 2, 3, 64, 65, 200_000])
def test_the_shuffle_is_numpys_legacy_one(size):
    ours, theirs = np.arange(size, dtype=np.int32), np.arange(size, dtype=np.int32)
    our_random, their_random = np.random.RandomState(5), np.random.RandomState(5)
    order.shuffle_apart(ours, size // 3, our_random)
    their_random.shuffle(theirs[: size // 3])
    their_random.shuffle(theirs[size // 3 :])
    np.testing.assert_array_equal(ours, theirs)
    assert our_random.rand() == their_random.rand()


def test_shuffles_of_over_four_billion_values_draw_as_numpy_does():
    random, first, partners = np.random.RandomState(5), 2**32 + 100, []
    while len(partners) < 200:
        partners += order.next_partners(random, first - len(partners)).tolist()
    # The legacy randint rejects masked words just as the shuffle does.
    assert partners[:200] == np.random.RandomState(5).randint(0, first + 1 - np.arange(200)).tolist()


@pytest.mark.parametrize("shape", [(8, 1), (2, 4)])
def test_step_s_holds_the_same_items_on_any_mesh(shape):
    mesh = Mesh(np.array(jax.devices()).reshape(shape), ("data", "seq"))
    batch = loader(blend(), sharding=NamedSharding(mesh, PartitionSpec("data", "seq"))).batch(3)
    assert_matches(batch, "blend_two", slice(48, 64))


def test_a_run_continues_from_a_count_that_is_no_multiple_of_the_batch_size():
    continued = loader(blend(consumed_samples=37), remainder="drop")
    assert len(continued) == (204 - 37) // 16
    assert_matches(joined(continued), "blend_two", slice(37, 37 + 160))


def test_stages_reproduce_a_ramp_up():
    ramp = loader(blend(), 4, stages=[{"step": 3, "batch_size": 8}, {"step": 5, "batch_size": 12}])
    assert_matches(ramp.batch(6), "blend_two", slice(40, 52))


@pytest.fixture
def tiny(tmp_path):
    """A source whose only sample is this one sequence."""

    def make(tokens, **keys):
        prefix = write_corpus(tmp_path / "tiny", [tokens])
        return jpd.sources.MegatronBlend(data_path=prefix, length=len(tokens) - 1, eod=9, **keys)

    return make


@pytest.mark.parametrize(
    ("keys", "changed"),
    [
        ({}, {}),
        ({"eod_mask_loss": True}, {"loss_weights": [1, 0, 1, 1, 0]}),
        ({"reset_attention_mask": True}, {"segment_ids": [1, 1, 2, 2, 2]}),
        ({"reset_position_ids": True}, {"segment_ids": [1, 1, 2, 2, 2], "positions": [0, 1, 0, 1, 2]}),
        (
            {"pad": 2},
            {"input_ids": [1, 9, 0, 3, 9], "targets": [9, 0, 3, 9, 4], "loss_weights": [1, 0, 1, 1, 1]},
        ),
    ],
)
def test_each_flag_on_one_sample(tiny, keys, changed):
    plain = {
        "input_ids": [1, 9, 2, 3, 9],
        "targets": [9, 2, 3, 9, 4],
        "loss_weights": [1, 1, 1, 1, 1],
        "segment_ids": [1, 1, 1, 1, 1],
        "positions": [0, 1, 2, 3, 4],
        "dataset_ids": 0,
    }
    (row,) = tiny([1, 9, 2, 3, 9, 4], **keys)
    assert {name: field.tolist() for name, field in row.items()} == plain | changed


def test_a_long_row_of_nothing_but_end_tokens(tiny):
    assert tiny([9] * 301, reset_position_ids=True)[0]["segment_ids"].tolist() == list(range(1, 301))


def test_one_rows_padding_does_not_mask_the_next(tmp_path):
    prefix = write_corpus(tmp_path / "padded", [[1, 7, 7, 1, 2, 3, 4]])
    source = jpd.sources.MegatronBlend(data_path=prefix, length=3, pad=7)
    for _ in range(2):
        assert sorted(row["loss_weights"].tolist() for row in source) == [[0, 0, 1], [1, 1, 1]]


def test_trace_names_the_tokens_of_each_row():
    source = blend("blend_tenths")
    corpora = {f"{name}.bin": jpd.sources.Megatron(path=name) for name in "abc"}
    traced = [
        [t for span in row for t in corpora[span.file][span.record]["input_ids"][span.start : span.stop]]
        for row in loader(source, 64).trace(1)
    ]
    assert traced == np.load("blend_tenths.npz")["tokens"][64:128].tolist()


def test_balancing_knows_each_rows_attention_work():
    source = blend("empty_sequences_both_flags")
    plain, balanced = (
        loader(source, 32, micro_batch={"size": 4, "balance": b}) for b in ("none", "attention")
    )

    def loads(batch):
        return [
            sum((np.bincount(row) ** 2).sum() for row in rows) for rows in np.split(batch["segment_ids"], 8)
        ]

    assert sorted(segments(balanced.batch(0))) == sorted(segments(plain.batch(0)))
    assert np.ptp(loads(balanced.batch(0))) < np.ptp(loads(plain.batch(0))) / 2


def test_varlen_needs_no_limit():
    varlen = {"size": 2, "varlen": True}
    assert loader(blend(), micro_batch=varlen).batch(0)["cu_seqlens"][0].tolist() == [0, 32, 64]
    batch = loader(blend(reset_position_ids=True), micro_batch=varlen).batch(0)
    assert batch["cu_seqlens"].shape[1] == 2 * 32 + 1  # Any token may start a segment.
    assert len(set(batch["cu_seqlens"][0].tolist())) == 1 + batch["segment_ids"][:2].max(axis=1).sum()


def test_spec_and_warmup_match_real_batches():
    run = loader(blend())
    for batch in (run.batch(0), run.warmup_batch()):
        assert {name: jax.ShapeDtypeStruct(one.shape, one.dtype) for name, one in batch.items()} == run.spec()
    assert run.warmup_batch()["loss_weights"].all()


def test_summary_counts_what_each_corpus_supplies():
    summary = blend()._rows.summary()
    drawn = np.bincount(np.load("blend_two.npz")["dataset_id"]).tolist()
    assert [(one["path"], one["samples"]) for one in summary["corpora"]] == [
        ("a.bin", drawn[0]),
        ("b.bin", drawn[1]),
    ]
    assert summary["tokens_in_rows"] == 204 * 32
    assert json.loads(json.dumps(summary)) == summary


def test_it_is_a_grain_source_that_pickles():
    source = blend()
    source[0]
    assert_matches(
        grain.MapDataset.source(pickle.loads(pickle.dumps(source))).batch(10)[2], "blend_two", slice(20, 30)
    )


def test_a_state_survives_moved_corpora_but_not_other_weights_or_order(tmp_path):
    batches = iter(loader(blend()))
    next(batches)
    state = batches.get_state()
    for name in ("a.bin", "a.idx", "b.bin", "b.idx"):
        shutil.copy(name, tmp_path / f"moved_{name}")
    moved = iter(loader(blend(data_path=[0.3, tmp_path / "moved_a", 0.7, tmp_path / "moved_b"])))
    moved.set_state(state)
    assert_same_batch(next(moved), next(batches))
    for keys, message in (
        ({"data_path": [0.4, "a", 0.6, "b"]}, r"data_path weights: it was \[0.3, 0.7\]"),
        ({"data_path": [0.3, "b", 0.7, "a"]}, "its data is not what the saved run read"),
        ({"samples": 300}, "samples: it was 203"),
        ({"consumed_samples": 1}, "consumed_samples: it was unset"),
    ):
        with pytest.raises(jpd.ConfigError, match=message):
            iter(loader(blend(**keys))).set_state(state)


def test_the_index_is_cached_and_rebuilt_if_damaged(cache_dir):
    with pytest.raises(jpd.ConfigError, match="cache: it is 'require'"):
        loader(blend(), cache="require")
    expected = everything(blend())
    assert_same_batch(loader(blend(), 204, cache="require").batch(0), expected)
    (entry,) = cache_dir.glob("*/megatron-order/*")
    entry.write_bytes(b"\1" * 16 + entry.read_bytes()[16:])
    assert_same_batch(everything(blend()), expected)


def test_a_corpus_rewritten_in_place_gets_a_new_index(tmp_path):
    for lengths in ([3, 9, 4, 5], [9, 3, 5, 4]):
        documents = numbered_documents(lengths)
        rows = everything(
            jpd.sources.MegatronBlend(data_path=write_corpus(tmp_path / "c", documents), length=4)
        )
        assert len(set(rows["input_ids"].ravel())) == 20


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": "998,1,1", "part": "valid"}, r"split: the valid part of a.bin has 0 of its \d+ sequences"),
        ({"split": "100,0,0", "part": "test"}, "part: split '100,0,0' gives test no share"),
        ({"split": "0,0,0"}, "split: got '0,0,0'"),
        ({"split": "1,1,1,1"}, "split: got"),
        ({"split": "90,-5,1e1"}, "split: got"),
        ({"samples": None}, "samples: a blend with weights needs this key"),
        ({"samples": 10**15}, "samples: shuffling .* more memory"),
        ({"data_path": ["a"], "samples": None, "length": 10**6}, "too few for a sample"),
        ({"data_path": []}, "data_path: got"),
        ({"data_path": [0.5, "a", "b"]}, "data_path: got"),
        ({"data_path": ["0.5", "a", "b", "c"]}, "data_path: got"),
        ({"data_path": [0, "a", 1, "b"]}, "must be positive"),
        ({"data_path": ["nan", "a", 1, "b"]}, "must be positive"),
        ({"data_path": "0.3 a 0.7 b"}, "data_path: '0.3 a 0.7 b' is not the prefix"),
        ({"data_path": ["a", "b"], "version": "2023-02"}, "blends only by weight"),
        ({"version": 0.10}, "version: got 0.1"),
        ({"version": "0.10", "surplus": 0.1}, "surplus: version 0.10"),
        ({"version": "2023-02", "pad": 1}, "pad: version 2023-02"),
        ({"eod": None}, "eod: eod_mask_loss needs"),
        ({"reset_position_ids": True, "reset_attention_mask": False}, "reset_attention_mask: it is false"),
        ({"consumed_samples": 204}, "consumed_samples: 204 leaves none"),
        ({"seed": 2**32}, "seed: got"),
    ],
)
def test_bad_settings_are_explained(keys, message):
    with pytest.raises(jpd.ConfigError, match=message):
        loader(blend(**keys))


def test_a_blend_that_overdraws_a_corpus_is_refused(tmp_path):
    prefix = write_corpus(tmp_path / "c", [[1] * 4])
    weights = [0.97] + [
        0.001
    ] * 30  # Rounding each share up lengthens the blend, mostly for the first corpus.
    keys = {
        "data_path": [item for weight in weights for item in (weight, prefix)],
        "samples": 10,
        "length": 4,
    }
    with pytest.raises(jpd.ConfigError, match="from corpus 0 .* which has 11"):
        len(jpd.sources.MegatronBlend(**keys))


def test_a_blend_is_neither_mixed_nor_packed_nor_shifted_again():
    with pytest.raises(jpd.ConfigError, match="cannot be mixed"):
        jpd.Loader(sources={"one": blend(), "two": blend()}, batch_size=2)
    with pytest.raises(jpd.ConfigError, match="Remove `packing`"):
        loader(blend(), packing={"method": "concat", "length": 32})
    with pytest.raises(jpd.ConfigError, match="Remove next_token"):
        loader(blend(), transforms=[{"kind": "next_token"}]).batch(0)
