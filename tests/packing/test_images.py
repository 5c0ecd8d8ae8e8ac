"""Images in conversations. Each image is one grey level, so that a batch shows which it is."""

import contextlib
import json

import jax
import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli import show
from jax_pretrain_data._src.loader.dataset import run_of
from jax_pretrain_data._src.transforms.image import batches
from tests.corpus.support import as_if_large
from tests.image_support import encoded, write_grey
from tests.packing.references import (
    IMAGE,
    SMOLVLM,
    VECTORS,
    WITH_IMAGES,
    assistant,
    image_count,
    text,
    user,
)
from tests.packing.support import loader_of, marked, stored
from tests.support import DATA, assert_same_batch, command_result, host_rows, joined, segments, state_after

TOKENS = {"token": "<mask>", "count": 2, "before": "(", "after": ")"}
NEXT, DECODE = {"kind": "next_token"}, {"kind": "decode_image", "size": 4, "crop": "stretch"}
SHORT = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
SMOL_TOKENS = {"token": "<image>", "count": 64, "before": "<fake_token_around_image><global-img>"}
SMOL_TOKENS["after"] = "<fake_token_around_image>"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("greys")
    for level in range(1, 200):
        write_grey(folder / f"{level}.png", level)
    (folder / "broken.png").write_bytes(b"not a picture")
    return folder


@pytest.fixture
def load(tmp_path, root):
    def load(records, length=64, method="best_fit", name="data.jsonl", source=None, packing=None, **keys):
        source = stored(tmp_path, records, name, **{"image_root": str(root), **(source or {})})
        keys = {"image_tokens": TOKENS, "transforms": [NEXT, DECODE], **keys}
        return loader_of(source, length, method, packing={"max_images": 3, **(packing or {})}, **keys)

    return load


def about(question, *levels, answer="A"):
    return {"messages": [user(question), assistant(answer)], "images": [f"{level}.png" for level in levels]}


def greys(batch):
    return batch["images"][:, :, 0, 0, 0]


def png(level):
    return encoded(Image.new("L", (3, 3), level), "PNG")


def test_ids_are_those_of_smolvlms_processor(load):
    records = [{"messages": one, "images": ["1.png"] * image_count(one)} for one in WITH_IMAGES]
    records.append(about("<image>What is this?", 1, answer="A cat."))
    loader = load(records, 256, "none", tokenizer={"path": SMOLVLM}, image_tokens=SMOL_TOKENS)
    expected, batch = json.loads((VECTORS / "smolvlm_ids.json").read_text()), joined(loader)
    assert segments(batch) == [*expected, expected[0]]
    trained = batch["targets"][2][batch["loss_weights"][2] > 0].tolist()
    assert (
        run_of(loader).context.encoder.decode(trained) == " A dog.<end_of_utterance> Two.<end_of_utterance>"
    )


SHAREGPT = [{"from": "human", "value": "<image><image>Q"}, {"from": "gpt", "value": "A"}]
ANSWER = assistant([text("A")])


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("a.jsonl", {"conversations": SHAREGPT, "image": ["7.png", "9.png"]}),
        ("a.jsonl", {"conversations": json.dumps(SHAREGPT), "images": ["7.png", "9.png"]}),
        ("a.jsonl", about("<image><image>Q", 7, 9)),
        ("a.jsonl", about("Q", 7, 9)),
        ("a.jsonl", {"prompt": json.dumps([user("Q")]), "completion": "A", "images": ["7.png", "9.png"]}),
        (
            "a.jsonl",
            {
                "messages": [
                    user([{"type": "image_url", "value": "7.png"}, IMAGE | {"content": "9.png"}, text("Q")]),
                    ANSWER,
                ]
            },
        ),
        ("a.jsonl", {"instruction": "<image><image>Q", "output": "A", "images": ["7.png", "9.png"]}),
        ("a.jsonl", {"prompt": [user("Q")], "completion": [assistant("A")], "images": ["7.png", "9.png"]}),
        (
            "a.jsonl",
            {"messages": [user([IMAGE | {"image": "7.png"}, IMAGE, text("Q")]), ANSWER], "image": "9.png"},
        ),
        (
            "a.parquet",
            {"messages": [user([IMAGE | {"image": png(7)}, IMAGE | {"image": png(9)}, text("Q")]), ANSWER]},
        ),
        (
            "a.parquet",
            {"messages": [user([IMAGE | {"index": 0}, IMAGE | {"index": 1}, text("Q")]), ANSWER]}
            | {"images": [{"bytes": png(7), "path": "x.png"}, {"bytes": None, "path": "9.png"}]},
        ),
    ],
)
def test_every_form_gives_the_same_row(load, name, record):
    batch = load([record], 32, name=name).batch(0)
    assert marked(batch, 0, 1) == "^user:(##)(##)Q$\n^assistant:«A$»\n"
    assert batch["image_indices"][0, 5:15].tolist() == [-1, -1, 0, 1, -1, -1, 2, 3, -1, -1]
    assert (greys(batch)[0].tolist(), batch["image_mask"][0].tolist()) == ([7, 9, 0], [True, True, False])
    assert (batch["image_indices"][1:] == -1).all() and not batch["image_mask"][1:].any()


def test_a_template_writes_its_own_marker_and_no_image_in_an_answer_is_trained(load):
    template = (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '<bos>\n' }}{% endfor %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    keys = {
        "tokenizer": {"path": "bytes", "chat_template": template},
        "image_tokens": TOKENS | {"marker": "<bos>"},
    }
    batch = load([about("<image>\nQ", 1, 2, answer="A<image>B")], **keys).batch(0)
    assert marked(batch, 0, 1) == "user:(##)\nQ$assistant:«A»(##)«\nB$»"
    batch = load([about([IMAGE, text("\nQ")], 1)], **keys).batch(0)
    assert marked(batch, 0, 1).startswith("user:(##)\n\nQ")  # Parts reach the template as they are.


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            about([IMAGE, text("Is <image> a tag?")], 1, answer="Yes, <image>."),
            "(##)Is <image> a tag?$«Yes, <image>.$»",
        ),
        (about("<image>Q", 1, answer="Use <image>."), "(##)Q$«Use <image>.$»"),
        (about("Q", 1, answer="<image> or <image>"), "(##)Q$«<image> or <image>$»"),
        (about("Q", answer="Use <image>."), "Q$«Use <image>.$»"),
        ({"instruction": "<image>Q", "output": "Use <image>.", "image": "1.png"}, "(##)Q$«Use <image>.$»"),
    ],
)
def test_a_marker_is_text_where_the_images_are_placed_otherwise(load, record, expected):
    batch = load([record], tokenizer={"path": "bytes", "chat_template": SHORT}).batch(0)
    assert marked(batch, 0, 1) == expected


def test_markers_that_are_only_in_answers_are_refused(load):
    records = [about("As SVG?", 1, answer="Use <image> here.")]
    with pytest.raises(jpd.ConfigError, match="line 1: its only <image> markers are in answers"):
        load(records)
    assert marked(load(records, allow=["images_in_answers"]).batch(0), 0, 1).endswith("«Use »(##)« here.$»\n")


def varied(count=50):
    """A record's answer is the letters whose codes are the levels of its images."""
    rng, records = np.random.default_rng(0), []
    for number in range(count):
        levels = rng.integers(65, 91, rng.integers(4)).tolist()
        question = "<image>" * len(levels) + "q" * int(rng.integers(1, 20))
        records.append(about(question, *levels, answer=f"{''.join(map(chr, levels))}.{number}"))
    return records


@pytest.mark.parametrize(
    ("scale", "source"),
    [
        (contextlib.nullcontext, {}),
        (as_if_large, {}),
        (as_if_large, {"shuffle_window": 16, "sample": [0, 0.8]}),
    ],
)
def test_each_record_comes_once_with_its_own_images(load, scale, source):
    keys = {
        "shuffle": True,
        "epochs": 2,
        "micro_batch": {"size": 2, "balance": "attention"},
        "source": source,
    }
    with scale():
        loader = load(varied(), 128, packing={"max_images": 4}, **keys)
        batch, seen = joined(loader), []
    for row, indices in enumerate(batch["image_indices"]):
        assert indices[indices >= 0].tolist() == list(range(2 * batch["image_mask"][row].sum()))
        for segment in range(1, batch["segment_ids"][row].max() + 1):
            letters, number = marked(batch, row, segment).partition("«")[2].removesuffix("$»\n").split(".")
            own = indices[(batch["segment_ids"][row] == segment) & (indices >= 0)][::2] // 2
            assert bytes(greys(batch)[row, own]).decode() == letters
            seen.append(int(number))
    assert set(np.bincount(seen)) <= {0, 2} and len(seen) >= (60 if source else 100)
    assert not batch["images"][~batch["image_mask"]].any()


@pytest.mark.parametrize("method", ["best_fit", "none"])
def test_find_gives_the_rows_whose_traces_hold_a_record(load, method):
    loader = load(
        varied(12), 48, method, packing={"max_images": 2, "overlong": "split"}, shuffle=True, epochs=2
    )
    places = [
        (s.record, step, row)
        for step in range(len(loader))
        for row, spans in enumerate(loader.trace(step))
        for s in spans
    ]
    for record in range(12):
        assert loader.find("data", "data.jsonl", record) == sorted(
            {place[1:] for place in places if place[0] == record}
        )


def test_a_plan_reads_no_image_and_a_host_only_its_own(load, monkeypatch):
    read, fetch = [], batches.stored_image
    monkeypatch.setattr(batches, "stored_image", lambda path, files: read.append(path) or fetch(path, files))
    random = [NEXT, DECODE | {"crop": "random"}, {"kind": "augment_image", "color_jitter": 0.5}]
    loader = load(varied(), 128, shuffle=True, transforms=random)
    assert not read
    part = host_rows(loader, 1, np.array([1, 3]))
    assert len(read) == part["image_mask"].sum() > 0
    assert_same_batch(part, {name: field[[1, 3]] for name, field in loader.batch(1).items()})


@pytest.mark.parametrize("method", ["best_fit", "none"])
def test_overlong_counts_images_and_never_cuts_one(load, method):
    records = [about("<image>a<image>b<image>c", 1, 2, 3), about("abcdefghijklmn<image>", 4)]
    keys = {"tokenizer": {"path": "bytes", "chat_template": SHORT}, "batch_size": 8}

    def rows(overlong, allow=()):
        loader = load(
            [*records, about("<image>abcdefgh", 5)],
            16,
            method,
            packing={"max_images": 2, "overlong": overlong},
            allow=allow,
            **keys,
        )
        batch = loader.batch(0)
        found = [
            (marked(batch, row, segment), greys(batch)[row, own[own >= 0][::2] // 2].tolist())
            for row, ids in enumerate(batch["segment_ids"])
            for segment in range(1, ids.max() + 1)
            for own in [batch["image_indices"][row, ids == segment]]
        ]
        return sorted(found)

    whole, starts = [("(##)abcdefgh$«A$»", [5])], [("(##)a(##)b", [1, 2]), ("abcdefghijklmn", [])]
    assert rows("drop") == whole
    with pytest.raises(jpd.ConfigError, match="leaves 2 records .* no trained token .*line 1"):
        rows("truncate")
    assert rows("truncate", ["untrained_records"]) == sorted(whole + starts)
    assert rows("split") == sorted([*whole, *starts, ("(##)c$«A$»", [3]), ("(##)$«A$»", [4])])
    with pytest.raises(jpd.ConfigError, match="2 of 3 records .* or have more than 2 images .*line 1"):
        rows("error")


def test_splitting_keeps_every_token_image_and_target(load):
    records = [one | {"messages": one["messages"] * 2, "images": one["images"] * 2} for one in varied(12)]
    whole = joined(load(records, 256, "none", packing={"max_images": 6}))
    split = joined(
        load(
            records, 20, "none", packing={"max_images": 2, "overlong": "split"}, source={"shuffle_window": 4}
        )
    )
    for name in ("input_ids", "targets", "loss_weights"):
        np.testing.assert_array_equal(
            split[name][split["segment_ids"] > 0], whole[name][whole["segment_ids"] > 0]
        )
    np.testing.assert_array_equal(greys(split)[split["image_mask"]], greys(whole)[whole["image_mask"]])


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (about("<image>Q", 1, 2), "2 images but 1 markers"),
        (about("<image>Q"), "0 images but 1 markers"),
        (
            {"conversations": [{"from": "human", "value": "Q"}, SHAREGPT[1]], "image": "1.png"},
            "1 images but 0",
        ),
        (about("<image>Q") | {"images": [None]}, "empty entry"),
        (about("<image>Q", 1) | {"image": "2.png"}, "both 'image' and 'images'"),
        (about([IMAGE | {"index": 1}, IMAGE | {"index": 0}], 1, 2), "in order"),
        (about("<image>Q", 1) | {"videos": ["a.mp4"]}, "not supported"),
    ],
)
def test_a_bad_record_is_named(load, record, problem):
    with pytest.raises(jpd.DataError, match=f"data.jsonl line 2: .*{problem}"):
        load([about("<image>Q", 1), record])


@pytest.mark.parametrize("transforms", [[NEXT, DECODE], [DECODE, NEXT]])
@pytest.mark.parametrize(
    ("image", "problem"), [("broken", "damaged"), ("absent", "missing"), ("../1", "leads out")]
)
def test_a_bad_image_leaves_its_conversation_untrained_and_moves_nothing(load, transforms, image, problem):
    def loader(image, **keys):
        records = [about("<image>" * 2 + "first", 1, image) | {"w": 2}, about("<image>Q", 3) | {"w": 3}]
        return load(
            records,
            80,
            source={"keep_columns": ["w"]},
            packing={"max_segments": 2},
            transforms=transforms,
            **keys,
        )

    expected = loader(2).batch(0)
    with pytest.raises(jpd.DataError, match=f"data.jsonl line 1: .*{problem}"):
        loader(image).batch(0)
    for name, fill in (("targets", 0), ("loss_weights", 0), ("image_indices", -1)):
        expected[name][expected["segment_ids"] == 1] = fill
    expected["images"][0, :2] = expected["image_mask"][0, :2] = expected["w"][0, 0] = 0
    assert greys(expected)[0].tolist() == [0, 0, 3]
    assert_same_batch(loader(image, bad_records="mask").batch(0), expected)


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
@pytest.mark.parametrize("content", [{"text": "cat"}, {"input_ids": [*b"cat", 256]}])
def test_the_image_of_a_caption_is_not_left_out_in_silence(load, name, content):
    records, keys = [content | {"image": None}, content | {"image": "1.png"}], {"transforms": [NEXT]}
    with pytest.raises(jpd.DataError, match="(line 2|record 1): it has images, but they need a conversation"):
        load(records, name=name, **keys)
    talk = {"talk": [about("Q")]}
    loader = load(records, name=name, source={"columns": {"unused": "image"}}, others=talk, **keys)
    assert segments(joined(loader)).count([*b"cat", 256]) == 2


@pytest.mark.parametrize("is_dataset", [False, True])
def test_nor_is_the_image_of_a_python_sources_ids(is_dataset):
    records = [{"input_ids": [*b"cat", 256], "image": image} for image in (None, "1.png")]
    source = pytest.importorskip("datasets").Dataset.from_list(records) if is_dataset else records
    with pytest.raises(jpd.DataError, match="record 1: it has images, but they need a conversation"):
        joined(loader_of(source, 64, "best_fit", packing={"max_images": 3}, image_tokens=TOKENS))


def test_an_array_with_four_axes_is_a_list_of_images():
    """In NumPy's format, a Hugging Face dataset stacks images of one size."""
    images = np.stack([np.full((3, 3, 3), level, np.uint8) for level in (5, 6)])
    keys = {"packing": {"max_images": 3}, "image_tokens": TOKENS, "transforms": [NEXT, DECODE]}
    batch = loader_of([about("<image><image>Q") | {"images": images}], 64, **keys).batch(0)
    assert greys(batch)[0].tolist() == [5, 6, 0]


def test_an_excluded_conversation_has_no_image_read(load):
    records = [about("<image>first", "absent"), about("<image>Q", 3)]
    batch = load(records, 80, source={"exclude": [{"file": "data.jsonl", "record": 0}]}).batch(0)
    assert (greys(batch)[0].tolist(), batch["image_mask"][0].tolist()) == ([0, 3, 0], [False, True, False])
    assert batch["image_indices"][batch["image_indices"] >= 0].tolist() == [2, 3]


class Brighten(jpd.ext.RecordTransform):
    def apply(self, record, rng):
        return record | {"images": [path.replace("1", "100") for path in record["images"]]}


def test_columns_and_preprocess_decide_which_images_are_read(load):
    record = {"messages": about("<image>Q")["messages"], "pictures": ["1.png"]}
    batch = load([record], source={"columns": {"images": "pictures"}, "preprocess": [Brighten()]}).batch(0)
    assert greys(batch)[0].tolist() == [100, 0, 0]


def test_a_python_source_may_hold_pillow_images_and_arrays():
    pictures = [[], [Image.new("L", (3, 3), 5)], [np.full((2, 2, 3), 6, np.uint8), png(7)]]
    records = [about("<image>" * len(one) + "Q") | {"images": one} for one in pictures]
    keys = {"packing": {"max_images": 2}, "image_tokens": TOKENS, "transforms": [NEXT, DECODE]}
    assert greys(loader_of(records, 64, "none", **keys).batch(0)).tolist() == [[0, 0], [5, 0], [6, 7], [0, 0]]
    assert greys(loader_of(records, 64, **keys).batch(0))[:2].tolist() == [[6, 7], [5, 0]]


def test_images_in_parquet_are_read_in_windows_of_row_groups(tmp_path):
    records = [about("<image>Q") | {"images": [{"bytes": png(level)}]} for level in range(1, 41)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet", row_group_size=5)
    source = {"format": "arrow", "path": str(tmp_path / "a.parquet"), "shuffle_window": 10}
    keys = {"packing": {"max_images": 2}, "image_tokens": TOKENS, "transforms": [NEXT, DECODE]}
    batch = joined(loader_of(source, 64, shuffle=True, **keys))
    levels = greys(batch)[batch["image_mask"]]
    assert sorted(levels) == list(range(1, 41))
    assert len(set((levels[:10] - 1) // 5)) == 2


def test_text_sources_mix_in_and_verify(load):
    web = {"format": "megatron", "path": str(DATA / "megatron" / "a"), "packing": {"method": "concat"}}
    loader = load(
        varied(8),
        128,
        others={"a": web, "b": web, "c": ["text"]},
        shuffle=True,
        batch_size=16,
        vocab_size=2**16,
    )
    batch = joined(loader)
    of_text = batch["source_ids"] > 0
    assert of_text.any() and batch["image_mask"][~of_text].any()
    assert not batch["images"][of_text].any() and (batch["image_indices"][of_text] == -1).all()
    assert command_result(loader, "verify")["ok"]


def test_each_slot_is_augmented_and_normalised_on_its_own_on_hosts_and_devices(load):
    erase = {"kind": "normalize_image", "erase_probability": 1.0, "erase_mode": "rand"}
    transforms = [NEXT, DECODE | {"size": 8}, {"kind": "augment_image", "color_jitter": 0.5}]
    records = [about("<image><image>Q", 99, 99)]
    first, second, unused = load(records, transforms=transforms).batch(0)["images"][0]
    assert (first != second).any() and not unused.any()
    keys = {"transforms": [*transforms[:2], erase], "batch_size": 8, "accumulation_steps": 2}
    on_host = load(records, **keys).batch(0)["images"]
    assert (on_host[0, 0, 0] != on_host[0, 0, 1]).any() and not on_host[0, 0, 2].any()
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2)), ("data", "sequence"))
    loader = load(records, sharding=jax.NamedSharding(mesh, jax.P("data", "sequence")), **keys)
    np.testing.assert_allclose(loader.batch(0)["images"], on_host, atol=1e-5)
    assert loader.warmup_batch()["image_mask"].all()


def test_the_torch_adapter_splits_tokens_and_keeps_all_of_a_rows_images(load):
    from jax_pretrain_data.torch import TorchLoader

    loader = load(varied(8), 128)
    batch, expected = (
        next(iter(TorchLoader(loader, rank=1, world_size=2, sequence_shards=2))),
        loader.batch(0),
    )
    np.testing.assert_array_equal(batch["images"], expected["images"])
    np.testing.assert_array_equal(batch["image_indices"], expected["image_indices"][:, 64:])


def test_show_has_each_image_and_one_placeholder_for_it(load):
    result = command_result(load([about("<image>Q<image>", 1, 2)]), "show", "--rows=1", "--html=unwritten")
    runs = [(run["text"], run.get("image")) for run in result["rows"][0]["segments"][0]["runs"]]
    assert runs[:4] == [("<bos>user:(", None), ("<mask>", 0), (")Q(", None), ("<mask>", 1)]
    assert show.render(result).count("<img") == 2


def test_the_placeholders_of_one_image_can_see_each_other():
    batch = {"segment_ids": np.ones((1, 6), int), "positions": np.arange(6)[None]}
    batch["image_indices"] = np.array([[-1, 0, 1, 2, 3, -1]])
    expected = np.tril(np.ones((6, 6), bool))
    expected[1, 2] = expected[3, 4] = True
    np.testing.assert_array_equal(jpd.attention_mask(batch, bidirectional_images=2)[0, 0], expected)
    with pytest.raises(jpd.ConfigError, match="image_tokens.count"):
        jpd.attention_mask(batch, bidirectional_images=True)


def test_other_image_tokens_cannot_resume_a_run(load):
    state = state_after(load(varied(8), 128), 1)
    with pytest.raises(jpd.ConfigError, match="image_tokens.before"):
        iter(load(varied(8), 128, image_tokens=TOKENS | {"before": "["})).set_state(state)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"method": "concat"}, "packing.method: .* has images"),
        ({"packing": {"max_images": None}}, "packing.max_images"),
        ({"image_tokens": None}, "image_tokens: "),
        ({"image_tokens": TOKENS | {"token": "<image>"}}, "image_tokens.token: bytes makes 7 tokens"),
        ({"source": {"packing": {"max_images": 1}}}, "holds for all sources"),
        ({"length": 3, "packing": {"overlong": "split"}}, "does not fit a row"),
    ],
)
def test_keys_that_cannot_work_are_refused(load, keys, problem):
    with pytest.raises(jpd.ConfigError, match=problem):
        load([about("<image>Q", 1)], **keys)
