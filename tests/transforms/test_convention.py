import itertools

import grain
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from jax_pretrain_data.transforms import Convention, NextToken, SequenceLayout
from tests.originals import bert, blend
from tests.support import DATA, assert_same_batch, causal_loader, joined, numbered_documents

ALWAYS = {"row_mask", "source_ids"}
CHAT = [
    {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]},
    {"input_ids": [5, 0, 6], "labels": [5, 0, 6]},
]
MASK = {"kind": "mask_tokens", "mask_id": 99, "vocab_size": 100, "special_ids": [0, 99]}


def chat(name, *before, **keys):
    transforms = [NextToken(), *before, Convention(name=name)]
    return causal_loader(CHAT, 8, "best_fit", **{"batch_size": 1, "transforms": transforms, **keys})


def first_row(batch):
    assert all(field.dtype.itemsize == 4 for name, field in batch.items() if name != "row_mask")
    return {name: field[0].tolist() for name, field in batch.items() if name not in ALWAYS}


class Sets(grain.transforms.Map):
    def __init__(self, **makers):
        self._makers = makers

    def map(self, row):
        return row | {name: make(row) for name, make in self._makers.items()}


def test_maxtext_counts_only_trained_targets_whatever_their_id():
    assert first_row(chat("maxtext").batch(0)) == {
        "inputs": [1, 2, 3, 4, 5, 0, 6, 0],
        "inputs_position": [0, 1, 2, 3, 0, 1, 2, 0],
        "inputs_segmentation": [1, 1, 1, 1, 2, 2, 2, 0],
        "targets": [0, 3, 4, 0, 0, 6, 0, 0],
        "targets_position": [0, 1, 2, 3, 0, 1, 2, 0],
        "targets_segmentation": [0, 1, 1, 0, 2, 2, 0, 0],
    }


def test_tunix_gets_a_mask_of_the_tokens_that_are_predicted():
    assert first_row(chat("tunix").batch(0)) == {
        "input_tokens": [1, 2, 3, 4, 5, 0, 6, 0],
        "input_mask": [0, 0, 1, 1, 0, 1, 1, 0],
        "positions": [0, 1, 2, 3, 0, 1, 2, 0],
        "segment_ids": [1, 1, 1, 1, 2, 2, 2, 0],
    }


def test_tunix_refuses_a_target_in_another_row_unless_it_may_be_dropped():
    keys = {"transforms": [NextToken(), Convention(name="tunix")], "batch_size": 2, "shuffle": False}
    with pytest.raises(jpd.ConfigError, match=r"(?s)tunix cannot train the last token.*dropped_labels"):
        causal_loader([[1, 2, 3, 4, 5, 6]], 4, **keys).batch(0)
    allowed = causal_loader([[1, 2, 3, 4, 5, 6]], 4, allow=["dropped_labels"], **keys)
    assert allowed.batch(0)["input_mask"].tolist() == [[0, 1, 1, 1], [0, 1, 0, 0]]


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (Sets(targets=lambda row: row["targets"] + 1), "these targets are others"),
        (Sets(loss_weights=lambda row: row["loss_weights"] / 2), "loss_weights holds 0.5"),
        (Sets(pair_mask=lambda row: np.ones(1, bool)), "does not know 'pair_mask'"),
        (SequenceLayout(layout="zigzag", shards=2), "cannot take tokens in zigzag order"),
    ],
)
def test_rows_that_tunixs_loss_cannot_express_are_refused(before, message):
    with pytest.raises(jpd.ConfigError, match=message):
        chat("tunix", before).batch(0)


def test_transformers_gets_unshifted_labels_and_no_attention_mask():
    assert first_row(chat("transformers").batch(0)) == {
        "input_ids": [1, 2, 3, 4, 5, 0, 6, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 0],
        "labels": [-100, -100, 3, 4, -100, 0, 6, -100],
        "shift_labels": [-100, 3, 4, -100, 0, 6, -100, -100],
        "cu_seq_lens_q": [0, 4, 7, 8, 8, 8, 8, 8, 8],
        "cu_seq_lens_k": [0, 4, 7, 8, 8, 8, 8, 8, 8],
        "max_length_q": 4,
        "max_length_k": 4,
    }


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("packing", [{"method": "concat"}, {"method": "best_fit", "max_segments": 3}])
def test_flash_attention_bounds_cover_each_micro_batch_and_part_its_segments(size, packing):
    keys = {"batch_size": 8, "epochs": 1, "micro_batch": size and {"size": size}}
    keys |= {"sources": {"a": [[1] * (1 + n * n % 7) for n in range(31)]}, "packing": packing | {"length": 8}}
    ours = jpd.Loader(transforms=[NextToken()], **keys)
    theirs = jpd.Loader(transforms=[NextToken(), Convention(name="transformers")], **keys)
    for plain, batch in zip(ours, theirs, strict=True):
        segments = (plain["segment_ids"] + 100 * np.arange(8)[:, None]).reshape(8 // (size or 1), -1)
        for ids, bounds, longest in zip(segments, batch["cu_seq_lens_q"], batch["max_length_q"], strict=True):
            lengths = [len(list(run)) for _, run in itertools.groupby(ids)]
            assert np.trim_zeros(np.diff(bounds), "b").tolist() == lengths and longest == max(lengths)


def test_shift_labels_keep_the_target_that_lies_in_the_next_row():
    transforms = [NextToken(), Convention(name="transformers")]
    row = first_row(causal_loader([[1, 2, 3, 4]], 3, transforms=transforms, shuffle=False).batch(0))
    assert (row["labels"], row["shift_labels"]) == ([-100, 2, 3], [2, 3, 4])


def test_permuted_rows_get_no_labels_for_a_model_to_shift():
    assert first_row(chat("transformers", SequenceLayout(layout="zigzag", shards=2)).batch(0)) == {
        "input_ids": [1, 2, 6, 0, 3, 4, 5, 0],
        "position_ids": [0, 1, 2, 0, 2, 3, 0, 1],
        "shift_labels": [-100, 3, -100, -100, 4, -100, 0, 6],
    }


def test_megatron_keeps_the_boundaries_of_packed_rows():
    assert first_row(chat("megatron").batch(0)) == {
        "tokens": [1, 2, 3, 4, 5, 0, 6, 0],
        "labels": [0, 3, 4, 0, 0, 6, 0, 0],
        "loss_mask": [0, 1, 1, 0, 1, 1, 0, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 0],
        "segment_ids": [1, 1, 1, 1, 2, 2, 2, 0],
    }


@pytest.mark.parametrize("case", ["blend_two", "empty_sequences_both_flags"])
def test_a_blend_equals_megatrons_own_items(case):
    batch = joined(blend(case, "megatron"))
    for name, expected in np.load(DATA / f"megatron/{case}.npz").items():
        np.testing.assert_array_equal(batch[name][batch["row_mask"]], expected, name)
    assert "dataset_ids" not in batch


def test_transformers_refuses_segments_that_positions_do_not_show():
    keys = {"eod": 0, "reset_attention_mask": True, "reset_position_ids": False}
    with pytest.raises(jpd.ConfigError, match="Set reset_position_ids"):
        blend("blend_two", "transformers", **keys).batch(0)


@pytest.mark.parametrize(("name", "file"), [("colossalai", "dense.h5"), ("mlperf", "varlen.hdf5")])
def test_dense_fields_equal_upstreams(name, file):
    batch, expected = joined(bert(name, file)), np.load(DATA / f"bert/{name}.npz")
    assert_same_batch(
        {key: batch[key] for key in expected}, {key: expected[key].astype(np.int32) for key in expected}
    )
    assert name == "mlperf" or batch.keys() == {*expected, *ALWAYS}


@pytest.mark.parametrize(("micro_batch", "capacity"), [({}, 256), ({"varlen": True, "max_targets": 35}, 40)])
def test_paddle_equals_upstreams_up_to_its_padding(micro_batch, capacity):
    batch = bert("paddle", batch_size=24, micro_batch={"size": 8, **micro_batch}).batch(0)
    expected = np.load(DATA / "bert/paddle.npz")
    dense = ["input_ids", "segment_ids", "input_mask", "next_sentence_labels"]
    assert batch.keys() == {*dense, "masked_lm_positions", "masked_lm_labels", "masked_lm_scale", *ALWAYS}
    assert batch["masked_lm_labels"].shape == (3, capacity, 1)
    for number in range(3):
        for name in dense:
            theirs = expected[f"b{number}_{name}"]
            narrowed = theirs.astype(np.int32) if theirs.dtype == np.int64 else theirs
            np.testing.assert_array_equal(batch[name][8 * number :][:8], narrowed, name, strict=True)
        for name, fill in (("masked_lm_positions", 0), ("masked_lm_labels", -1)):
            theirs, ours = expected[f"b{number}_{name}"], batch[name][number]
            assert ours[: len(theirs)].tolist() == theirs.tolist()
            assert (ours[len(theirs) :] == fill).all()
        np.testing.assert_array_equal(
            batch["masked_lm_scale"][number], expected[f"b{number}_mask_token_num"], strict=True
        )


@pytest.mark.parametrize(
    "keys", [{}, {"varlen": True, "max_tokens": 150, "max_targets": 25, "balance": "tokens"}]
)
def test_mlperfs_flat_fields_index_its_dense_ones(keys):
    batch = bert("mlperf", batch_size=30, micro_batch={"size": 5, **keys}).batch(0)
    assert "cu_seqlens" not in batch
    assert batch["nonzeros_indices"].shape == (6, keys.get("max_tokens", 160))
    assert batch["masked_lm_ids"].shape == (6, keys.get("max_targets", 160))
    assert batch["seq_len"].tolist() == batch["input_mask"].sum(axis=1).tolist()
    assert batch["next_sentence_labels"][~batch["row_mask"]].tolist() == 6 * [-1]
    groups = zip(batch["input_mask"].reshape(6, 5, 32), batch["masked_lm_labels"].reshape(6, -1), strict=True)
    for number, (mask, labels) in enumerate(groups):
        assert batch["prefix_sum_seq_len"][number].tolist() == [0, *mask.sum(axis=1).cumsum()]
        assert batch["max_seq_len"][number].tolist() == [mask.sum(axis=1).max()]
        assert batch["num_valid"][number].tolist() == [np.count_nonzero(labels)]
        for name, expected in (
            ("nonzeros_indices", np.flatnonzero(mask)),
            ("masked_lm_position", np.flatnonzero(labels)),
            ("masked_lm_ids", labels[labels != 0]),
        ):
            assert np.trim_zeros(batch[name][number], "b").tolist() == expected.tolist()


def test_transformers_takes_masked_rows_too():
    batch, expected = bert("transformers", batch_size=32).batch(0), np.load(DATA / "bert/mlperf.npz")
    assert batch.keys() == {
        "input_ids",
        "attention_mask",
        "token_type_ids",
        "labels",
        "next_sentence_label",
        *ALWAYS,
    }
    labels = np.where(expected["masked_lm_labels"], expected["masked_lm_labels"], -100)
    assert batch["labels"].tolist() == labels.tolist() + 8 * [[-100] * 32]
    assert batch["attention_mask"][:24].tolist() == expected["input_mask"].tolist()
    assert batch["next_sentence_label"].tolist() == expected["next_sentence_labels"].tolist() + 8 * [-100]


def test_masked_documents_are_not_taken_for_causal_ones():
    def batch(*last):
        return causal_loader(numbered_documents([9, 16]), 16, "none", transforms=[MASK, *last]).batch(0)

    plain = batch()
    expected = np.where(plain["loss_weights"], plain["targets"], -100)
    assert batch(Convention(name="transformers"))["labels"].tolist() == expected.tolist()
    assert not batch(Convention(name="colossalai"))["segment_ids"].any()
    with pytest.raises(jpd.ConfigError, match="cannot tell what these targets are"):
        Convention(name="transformers").map({name: field[0] for name, field in plain.items()})


def test_a_masked_id_of_zero_comes_through_or_is_refused():
    row = {
        "input_ids": [70000, 103, 103, 0],
        "segment_ids": [1, 1, 1, 0],
        "positions": [0, 1, 2, 0],
        "targets": [0, 0, 40000, 0],
        "loss_weights": [0, 1, 1, 0],
    }
    assert Convention(name="colossalai").map(row)["masked_lm_labels"].tolist() == [-1, 0, 40000, -1]
    assert Convention(name="paddle").map(row)["masked_lm_labels"].ravel().tolist() == [0, 40000] + 6 * [-1]
    with pytest.raises(jpd.ConfigError, match=r"(?s)a masked token has id 0.*\[dropped_labels"):
        Convention(name="mlperf").map(row)
    keys = {"batch_size": 1, "micro_batch": {"size": 1}, "allow": ["dropped_labels"]}
    flat = jpd.Loader(sources={"a": [row]}, transforms=[Convention(name="mlperf")], **keys).batch(0)
    assert flat["input_ids"][0, 0] == 70000 and flat["num_valid"].tolist() == [[2]]
    assert flat["masked_lm_position"].tolist() == [[1, 2, 0, 0]]
    assert flat["masked_lm_ids"].tolist() == [[0, 40000, 0, 0]]


@pytest.mark.parametrize("before", [[], [MASK | {"vocab_size": 30522}]])
@pytest.mark.parametrize(("micro_batch", "capacity"), [({}, 128), ({"varlen": True, "max_targets": 16}, 16)])
def test_warmup_fills_the_flat_fields(before, micro_batch, capacity):
    keys = {"before": before, "micro_batch": {"size": 4, **micro_batch}}
    mlperf, paddle = bert("mlperf", **keys).warmup_batch(), bert("paddle", **keys).warmup_batch()
    assert mlperf["prefix_sum_seq_len"].tolist() == 2 * [[0, 32, 64, 96, 128]]
    assert mlperf["num_valid"].tolist() == paddle["masked_lm_scale"].tolist() == 2 * [[capacity]]
    assert mlperf["masked_lm_ids"].shape == (2, capacity)
    assert (paddle["masked_lm_labels"] >= 0).all()


@pytest.mark.parametrize("name", ["maxtext", "transformers", "megatron", "mlperf", "paddle", "colossalai"])
def test_a_mesh_changes_no_value_and_splits_no_flat_field(name):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "seq"))
    make = chat if name in ("maxtext", "transformers", "megatron") else bert
    # With a row a micro-batch, the flat fields are as long as a row.
    keys = {"batch_size": 4, "accumulation_steps": 2, "micro_batch": {"size": 1}}
    loader = make(name, sharding=NamedSharding(mesh, PartitionSpec("data", "seq")), **keys)
    batch, whole = loader.batch(0), make(name, **keys).batch(0)
    assert_same_batch(batch, whole)
    for key, field in batch.items():
        assert loader.spec()[key] == jax.ShapeDtypeStruct(field.shape, field.dtype, sharding=field.sharding)
        assert not any(
            np.shares_memory(whole[key], other) for other in whole.values() if other is not whole[key]
        )
        if key in ("prefix_sum_seq_len", "nonzeros_indices", "masked_lm_ids", "masked_lm_positions"):
            assert field.addressable_shards[0].data.shape == (2, 1, *field.shape[2:])


def test_a_users_own_fields_stay():
    batch = chat("maxtext", Sets(doubled=lambda row: 2 * row["input_ids"])).batch(0)
    assert batch["doubled"].tolist() == (2 * batch["inputs"]).tolist()
    assert batch.keys() > ALWAYS


DOUBLED = Sets(doubled=lambda row: 2 * row["input_ids"])
VARLEN = {"size": 1, "varlen": True, "max_segments": 2}


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("make", "name", "known"),
    [
        (
            chat,
            "maxtext",
            "inputs inputs_position inputs_segmentation targets targets_position targets_segmentation",
        ),
        (chat, "megatron", "tokens labels loss_mask position_ids cu_seqlens max_seqlen"),
        (
            chat,
            "transformers",
            "input_ids position_ids labels shift_labels "
            "cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k",
        ),
        (bert, "transformers", "input_ids attention_mask labels token_type_ids next_sentence_label"),
        (bert, "colossalai", "input_ids input_mask segment_ids masked_lm_labels"),
        (
            bert,
            "mlperf",
            "input_ids input_mask segment_ids masked_lm_labels next_sentence_labels seq_len max_seq_len "
            "prefix_sum_seq_len nonzeros_indices masked_lm_position masked_lm_ids num_valid",
        ),
        (
            bert,
            "paddle",
            "input_ids input_mask segment_ids masked_lm_positions masked_lm_labels next_sentence_labels "
            "masked_lm_scale",
        ),
    ],
)
def test_strict_gives_only_the_systems_fields_and_changes_none(make, name, known, sharded):
    def loader(strict):
        keys = {"batch_size": 4, "epochs": 1, "micro_batch": VARLEN}
        if sharded:
            keys["sharding"] = NamedSharding(Mesh(jax.devices()[:2], ("data",)), PartitionSpec("data"))
        before = [NextToken()] if make is chat else []
        return make(name, transforms=[*before, DOUBLED, Convention(name=name, strict=strict)], **keys)

    strict, batch = loader(True), loader(False).batch(0)
    assert batch.keys() > {*ALWAYS, "doubled"}
    assert_same_batch(next(iter(strict)), {key: batch[key] for key in known.split()})
    assert strict.spec().keys() == strict.warmup_batch().keys() == set(known.split())


def test_strict_works_on_one_row_too():
    row = {name: field[0] for name, field in causal_loader(CHAT, 8).batch(0).items()}
    assert Convention(name="megatron", strict=True).map(row).keys() == {
        "tokens",
        "labels",
        "loss_mask",
        "position_ids",
    }


def test_strict_keeps_what_megatrons_blends_and_retro_give(checkout):
    strict = "transforms=[{kind: convention, name: megatron, strict: true}]"
    assert "dataset_id" in jpd.Loader.from_config("configs/megatron_blend.yaml", [strict]).spec()
    fields = jpd.Loader.from_config("configs/retro.yaml", [strict]).spec()
    assert [name for name in fields if name.startswith("neighbor")] == ["neighbor_tokens"]


@pytest.mark.parametrize(
    ("recipe", "place", "field"), [("dpo", 1, "pair_mask"), ("vision_language", 3, "images")]
)
def test_strict_refuses_to_leave_out_what_training_needs(checkout, recipe, place, field):
    strict = f"transforms.{place}={{kind: convention, name: transformers, strict: true}}"
    with pytest.raises(jpd.ConfigError, match=f"transformers does not know '{field}'.* Remove `strict`"):
        jpd.Loader.from_config(f"configs/{recipe}.yaml", [strict])


class OnDevices(jpd.ext.BatchTransform):
    def bind(self, spec, context):
        return jpd.ext.Bound(spec, lambda batch: {}, on_devices=True)


def test_no_transform_follows_a_strict_convention():
    with pytest.raises(jpd.ConfigError, match="transforms.1.strict: .* row_mask, which transform 2 needs"):
        chat("maxtext", transforms=[NextToken(), Convention(name="maxtext", strict=True), OnDevices()])


ZIGZAG, STRIPED = (SequenceLayout(layout=layout, shards=2) for layout in ("zigzag", "striped"))
PACKED = {"method": "best_fit", "length": 32, "max_segments": 3}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: chat("mlperf"), "transforms.1.name: mlperf cannot express the causal targets"),
        (lambda: bert("maxtext").batch(0), "maxtext cannot express the masked targets"),
        (lambda: blend("blend_two", "colossalai").batch(0), "colossalai cannot express the causal targets"),
        (lambda: chat("maxtext", ZIGZAG), "maxtext cannot take tokens in zigzag order. Remove"),
        (lambda: chat("megatron", STRIPED), "megatron cannot take tokens in striped order. Use zigzag"),
        (lambda: bert("colossalai", before=[ZIGZAG]), "cannot take tokens in zigzag order"),
        (lambda: bert("transformers", before=[ZIGZAG]).batch(0), "cannot take tokens in zigzag order"),
        (lambda: bert("mlperf", packing=PACKED), "mlperf has no field that keeps the sequences"),
        (lambda: bert("transformers", packing=PACKED).batch(0), "has no field that keeps the sequences"),
        (
            lambda: bert("paddle", before=[Sets(segment_ids=lambda row: row["token_type_ids"] + 1)]).batch(0),
            "has no field that keeps the sequences",
        ),
        (lambda: bert("paddle", micro_batch=None), "Set micro_batch.size"),
        (lambda: chat("maxtext", Convention(name="megatron")), "transforms.1.kind: .* once and last"),
        (
            lambda: chat("maxtext", transforms=[Convention(name="maxtext"), NextToken()]),
            "put next_token .* first",
        ),
        (
            lambda: chat("maxtext", transforms=[Convention(name="maxtext")]).batch(0),
            "needs the field 'targets'",
        ),
        (lambda: chat("maxtext", Sets(inputs=lambda row: 1)).batch(0), "makes the field 'inputs'"),
        (lambda: chat("maxtext", Sets(targets=lambda row: row["targets"][:3])).batch(0), "one value a token"),
        (
            lambda: chat("transformers", Sets(loss_weights=lambda row: row["loss_weights"] / 2)).batch(0),
            "only says whether a token is trained, but loss_weights holds 0.5",
        ),
    ],
)
def test_what_a_convention_cannot_express_is_refused(make, message):
    with pytest.raises(jpd.ConfigError, match=message):
        make()
