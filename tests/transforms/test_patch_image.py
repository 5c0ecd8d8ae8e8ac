"""Images at native resolution: `patch_image`, and `image_tokens.native`."""

import base64
import io
import json

import jax
import numpy as np
import pytest
from PIL import Image, ImageFile

import jax_pretrain_data as jpd
from jax_pretrain_data._src.image.decoding import upright_size
from jax_pretrain_data.transforms import PatchImage
from tests.image_support import apply, encoded, picture, psnr
from tests.packing.references import assistant, user
from tests.packing.support import loader_of, marked, stored
from tests.support import assert_same_batch, command_result, joined, state_after
from tests.training.support import sharding_of
from tests.transforms.processors import VECTORS, checksum
from tests.transforms.test_decode_image import by_pillow

TOKENS = {"token": "<mask>", "count": 6, "native": "gemma4", "before": "(", "after": ")"}
NEXT, PATCH = {"kind": "next_token"}, {"kind": "patch_image"}
SHORT = {"path": "bytes", "chat_template": "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"}
# Heights and widths, and the rows and columns of tokens that a budget of 6 gives them.
SHAPES = {(30, 30): (2, 2), (20, 31): (1, 3), (40, 60): (2, 3), (90, 10): (6, 1), (10, 52): (1, 5)}
RECORDED = [json.loads(line) for line in VECTORS.read_text().splitlines()]


def grey(size, level=0, format="PNG"):
    return encoded(Image.new("L", tuple(size)[::-1], level), format)


def about(question, *images):
    return {"messages": [user(question), assistant("A")], "images": list(images)}


def turned(image, orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(image, format, exif=exif)


def as_patches(image):
    """As the processors cut them."""
    pixels = np.asarray(image)
    return pixels.reshape(len(pixels) // 16, 16, -1, 16, 3).swapaxes(1, 2).reshape(-1, 768)


@pytest.fixture
def load(tmp_path):
    """Image n is `n.png`, of grey level n and one of `SHAPES` in turn."""
    for level in range(1, 60):
        (tmp_path / f"{level}.png").write_bytes(grey(list(SHAPES)[level % 5], level))

    def load(records, length=64, method="best_fit", name="data.jsonl", source=None, packing=None, **keys):
        if records is not None:
            source = stored(tmp_path, records, name, **(source or {}))
        elif source is None:  # the file as it was last written
            source = {"format": "json", "path": str(tmp_path / name)}
        keys = {"image_tokens": TOKENS, "transforms": [NEXT, PATCH], "tokenizer": SHORT, **keys}
        return loader_of(source, length, method, packing={"max_images": 3, **(packing or {})}, **keys)

    return load


def varied(count=24):
    levels, rng = iter(range(1, 60)), np.random.default_rng(0)
    return [
        about("Q" * rng.integers(1, 20), *(f"{next(levels)}.png" for _ in range(number % 4)))
        for number in range(count)
    ]


def levels_of(batch):
    """The images of a batch, each checked against its placeholders and its size."""
    levels, is_used = [], batch["image_mask"]
    assert not batch["patches"][~is_used].any() and (batch["patch_positions"][~is_used] == -1).all()
    for row, slot in np.argwhere(is_used):
        patches, positions = batch["patches"][row, slot], batch["patch_positions"][row, slot]
        levels.append(level := int(patches[0, 0]))
        rows, columns = list(SHAPES.values())[level % 5]
        count, indices = rows * columns, batch["image_indices"][row]
        assert sorted(indices[indices // 6 == slot]) == list(range(6 * slot, 6 * slot + count))
        assert positions.max(axis=0).tolist() == [3 * columns - 1, 3 * rows - 1]
        assert (patches[: 9 * count] == level).all() and not patches[9 * count :].any()
    return levels


def test_coordinates_are_those_of_transformers_processors():
    lines = [line for line in RECORDED if not isinstance(line[2], str)]
    assert len(lines) == 2 * 209
    for rule, most, size, count, expected, *_ in lines:
        row = apply(PatchImage(rule=rule, max_patches=most), image=grey(size, 9, "JPEG"))
        assert checksum(row["patch_positions"]) == expected, (rule, most, size)
        assert row["patches"][:count].all() and not row["patches"][count:].any()


@pytest.mark.parametrize("budget", [70, 140, 280, 560, 1120])
def test_placeholders_are_as_many_as_gemma_4s_processor_counts(budget):
    lines = [line for line in RECORDED if line[:2] == ["gemma4", 9 * budget] and not isinstance(line[2], str)]
    records = [about("Q", grey(line[2], format="JPEG")) for line in lines]
    keys = {"image_tokens": TOKENS | {"count": budget}, "packing": {"max_images": 1}, "transforms": [NEXT]}
    batch = joined(loader_of(records, budget + 8, "none", tokenizer=SHORT, **keys))
    assert (batch["image_indices"] >= 0).sum(axis=1)[: len(lines)].tolist() == [line[-1] for line in lines]


def test_real_photos_get_the_processors_counts_and_are_within_34_db_of_pillow(real_data):
    lines = [line for line in RECORDED if isinstance(line[2], str)]
    assert len(lines) == 2 * 9
    for rule, _, name, count, expected, *placeholders in lines:
        data = (real_data / "images" / name).read_bytes()
        row = apply(PatchImage(rule=rule), image=data)
        assert checksum(row["patch_positions"]) == expected, (rule, name)
        size = tuple(16 * (row["patch_positions"].max(axis=0) + 1))
        resized = by_pillow(data).resize(size, Image.Resampling["BICUBIC" if placeholders else "BILINEAR"])
        assert psnr(row["patches"][:count], as_patches(resized)) >= 34, (rule, name)
        if placeholders:
            keys = {"image_tokens": TOKENS | {"count": 280}, "packing": {"max_images": 1}, "tokenizer": SHORT}
            batch = loader_of([about("Q", data)], 288, "none", transforms=[NEXT, PATCH], **keys).batch(0)
            assert [(batch["image_indices"] >= 0).sum()] == placeholders
            np.testing.assert_array_equal(batch["patches"][0, 0], row["patches"])


def test_patches_are_in_reading_order_with_the_channel_fastest():
    pixels = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)
    row = apply(PatchImage(rule="naflex", max_patches=7), image=pixels)
    assert row["patch_positions"].tolist() == [[0, 0], [1, 0], [2, 0], [0, 1], [1, 1], [2, 1], [-1, -1]]
    np.testing.assert_array_equal(row["patches"], [*as_patches(pixels), np.zeros(768)])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_size_is_upright_and_comes_from_the_header(load, tmp_path, monkeypatch, format):
    files = [turned(picture(40, 60), orientation, format) for orientation in range(1, 9)]
    with monkeypatch.context() as patched:
        patched.setattr(ImageFile.ImageFile, "load", None)
        assert list(map(upright_size, files)) == [(40, 60)] * 4 + [(60, 40)] * 4
    (tmp_path / "turned").write_bytes(files[5])
    batch = load([about("Q", "turned")]).batch(0)
    assert psnr(batch["patches"][0, 0], as_patches(by_pillow(files[5]).resize((96, 144)))) > 34


def test_a_header_may_be_long(load, tmp_path):
    jpeg, comment = turned(picture(40, 60), 6, "JPEG"), b"\xff\xfe\xff\xff" + bytes(65533)
    (tmp_path / "long.jpg").write_bytes(jpeg[:2] + comment + jpeg[2:])
    (tmp_path / "long.png").write_bytes(encoded(Image.effect_noise((200, 300), 99), "PNG"))
    (tmp_path / "large.jpg").write_bytes(encoded(Image.effect_noise((400, 600), 99)))
    batch = load([about("Q", "long.jpg", "long.png", "large.jpg")]).batch(0)
    assert batch["patch_positions"][0].max(axis=1).tolist() == [[5, 8]] * 3


@pytest.mark.parametrize("form", ["paths", "renamed", "parquet", "python"])
def test_each_image_takes_its_own_number_of_placeholders(load, tmp_path, form):
    files = [(tmp_path / name).read_bytes() for name in ("5.png", "6.png")]
    record = about("<image>or<image>", "5.png", "6.png")
    if form == "python":
        loader = load(None, source=[record | {"images": [Image.open(io.BytesIO(files[0])), files[1]]}])
    elif form == "parquet":
        loader = load(
            [record | {"images": [{"bytes": file, "path": None} for file in files]}], name="a.parquet"
        )
    elif form == "renamed":
        (tmp_path / "sub").mkdir()
        source = {"columns": {"images": "shots"}, "image_root": str(tmp_path)}
        loader = load(
            [{"messages": record["messages"], "shots": record["images"]}], name="sub/a.jsonl", source=source
        )
    else:
        loader = load([record])
    batch = loader.batch(0)
    assert marked(batch, 0, 1) == "(####)or(###)$«A$»"
    assert batch["image_indices"][0, :13].tolist() == [-1, 0, 1, 2, 3, -1, -1, -1, -1, 6, 7, 8, -1]
    assert levels_of(batch) == [5, 6]


@pytest.mark.parametrize(
    "keys",
    [
        {"method": "none"},
        {"shuffle": True, "micro_batch": {"size": 1, "balance": "attention"}},
        {"length": 16, "packing": {"overlong": "split"}},
        {"transforms": [NEXT, PATCH, {"kind": "sequence_layout", "layout": "zigzag", "shards": 2}]},
    ],
)
def test_each_image_comes_once_with_its_placeholders(load, keys):
    assert sorted(levels_of(joined(load(varied(), **keys)))) == list(range(1, 37))


def test_a_row_holds_more_images_than_their_budgets_would_allow(load):
    loader = load(
        [about("Q", f"{level}.png") for level in (1, 6, 11)],
        21,
        image_tokens=TOKENS | {"before": "", "after": ""},
    )
    assert levels_of(loader.batch(0)) == [1, 6, 11]
    loader = load(
        [about("Q", "1.png", "6.png", "11.png")], 13, image_tokens=TOKENS | {"before": "", "after": ""}
    )
    assert levels_of(loader.batch(0)) == [1, 6, 11]


def test_batches_of_different_images_compile_once(load):
    normalize = {"kind": "normalize_image", "mean": 0, "std": 1}
    keys = {
        "transforms": [NEXT, PATCH, normalize],
        "sharding": sharding_of(np.reshape(jax.devices(), (2, 4))),
    }
    loader, traces = load(varied(), batch_size=2, **keys), []
    count = jax.jit(lambda batch: traces.append(None) or (batch["patch_positions"] >= 0).sum())
    assert len({int(count(batch)) for batch in (loader.warmup_batch(), *loader)}) > 3 and len(traces) == 1


def test_normalising_leaves_padding_zero_on_hosts_and_devices(load):
    keys = {"transforms": [NEXT, PATCH, {"kind": "normalize_image", "mean": [0.5, 0.25, 0], "std": 0.5}]}
    plain, floats = load(varied(), batch_size=2).batch(1), load(varied(), batch_size=2, **keys).batch(1)
    expected = (plain["patches"] / 255 - np.tile([0.5, 0.25, 0], 256)) / 0.5
    expected[plain["patch_positions"][..., 0] < 0] = 0
    np.testing.assert_allclose(floats["patches"], expected, atol=1e-6)
    placed = load(varied(), batch_size=2, sharding=sharding_of(np.reshape(jax.devices(), (2, 4))), **keys)
    assert_same_batch(jax.device_get(placed.batch(1)), floats)


def test_pairs_have_no_axis_of_slots_and_a_masked_one_is_empty():
    records = [{"image": grey((16, 48), 7), "text": "a"}, {"image": b"broken", "text": "b"}]
    transforms = [PATCH | {"rule": "naflex", "max_patches": 3}, {"kind": "tokenize_text", "length": 4}]
    keys = {"tokenizer": {"path": "bytes"}, "batch_size": 2, "shuffle": False, "bad_records": "mask"}
    loader = jpd.Loader(sources={"a": records}, transforms=transforms, **keys)
    batch = loader.batch(0)
    assert batch["patch_positions"].tolist() == [[[0, 0], [1, 0], [2, 0]], [[-1, -1]] * 3]
    assert (batch["patches"] == np.array([7, 0])[:, None, None]).all()
    shown = command_result(loader, "show", "--html=unwritten")["rows"][0]["png_base64"]
    assert Image.open(io.BytesIO(base64.b64decode(shown))).size == (48, 16)


def test_text_sources_mix_in(load, tmp_path):
    sources = {"text": [[1, 2, 3]] * 4, "seen": stored(tmp_path, varied(4), "seen.jsonl")}
    packing = {"method": "best_fit", "length": 64, "max_images": 3}
    keys = {"tokenizer": SHORT, "image_tokens": TOKENS, "transforms": [NEXT, PATCH], "shuffle": False}
    loader = jpd.Loader(sources=sources, packing=packing, batch_size=4, epochs=1, **keys)
    assert sorted(levels_of(joined(loader))) == list(range(1, 7))


def test_an_excluded_conversation_has_no_patches(load):
    records = [about("Q", "1.png"), about("Q", "2.png")]
    batch = load(records, source={"exclude": [{"file": "data.jsonl", "record": 0}]}).batch(0)
    assert levels_of(batch) == [2]


def test_show_puts_each_image_together_again(load, tmp_path):
    picture(96, 144).save(tmp_path / "exact.png")
    loader = load([about("Q", "exact.png", "3.png")])
    (row, *_) = command_result(loader, "show", "--rows=1", "--html=unwritten")["rows"]
    first, second = (Image.open(io.BytesIO(base64.b64decode(png))) for png in row["pngs_base64"])
    assert first.tobytes() == picture(96, 144).tobytes() and second.size == (48, 288)
    assert "".join(run["text"] for run in row["segments"][0]["runs"]).startswith("(<mask>)(<mask>)Q")


def test_the_torch_adapter_keeps_patches_as_bytes(load):
    from jax_pretrain_data.torch import TorchLoader

    loader = load(varied())
    batch = next(iter(TorchLoader(loader)))
    assert batch["patches"].numpy().dtype == np.uint8
    assert levels_of({name: field.numpy() for name, field in batch.items()}) == levels_of(loader.batch(0))


@pytest.mark.parametrize("size", [(60, 40), (80, 120), (30, 30)])
def test_an_image_whose_size_has_changed_is_a_bad_record(load, tmp_path, size):
    records = [about("Q", "1.png"), about("Q", "2.png")]
    refusing, masking = load(records), load(None, bad_records="mask")
    assert levels_of(refusing.batch(0)) == levels_of(masking.batch(0))
    (tmp_path / "2.png").write_bytes(grey(size, 2))
    with pytest.raises(jpd.DataError, match=r"data.jsonl line 2.*had another size.*cache: rebuild"):
        refusing.batch(0)
    batch = masking.batch(0)
    assert levels_of(batch) == [1] and batch["loss_weights"].sum() == 2
    assert not command_result(masking, "verify")["ok"]
    rebuilt = load(None, cache="rebuild").batch(0)
    assert (rebuilt["patch_positions"][..., 0] >= 0).sum() == 9 * (rebuilt["image_indices"] >= 0).sum()


def test_an_image_without_a_header_is_a_bad_record_and_a_missing_one_is_never_masked(load, tmp_path):
    (tmp_path / "broken.png").write_bytes(b"not a picture")
    records = [about("Q", "1.png"), about("Q", "2.png", "broken.png")]
    with pytest.raises(jpd.DataError, match=r"data.jsonl line 2.*no known format"):
        load(records).batch(0)
    assert levels_of(load(records, bad_records="mask").batch(0)) == [1]
    with pytest.raises(jpd.DataError, match=r"other.jsonl.*gone.png.*missing"):
        load([about("Q", "gone.png")], name="other.jsonl", bad_records="mask").batch(0)


def test_a_prepared_plan_opens_no_image(load, tmp_path):
    expected = load(varied()).trace(0)
    for path in tmp_path.glob("*.png"):
        path.unlink()
    assert load(None, cache="require").trace(0) == expected


def test_a_run_of_fixed_counts_cannot_resume_at_native_resolution(load):
    state = state_after(load(varied(), image_tokens=TOKENS | {"native": None}, transforms=[NEXT]), 1)
    with pytest.raises(jpd.ConfigError, match="image_tokens"):
        iter(load(varied(), transforms=[NEXT])).set_state(state)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"transforms": [NEXT, {"kind": "decode_image", "size": 8}]}, "Use patch_image"),
        ({"image_tokens": TOKENS | {"native": None}}, "Set `image_tokens.native: gemma4`"),
        ({"image_tokens": TOKENS | {"native": "qwen"}}, "image_tokens.native"),
        ({"transforms": [NEXT, PATCH | {"rule": "naflex"}]}, "rule: image_tokens has counted"),
        ({"transforms": [NEXT, PATCH | {"max_patches": 9}]}, "max_patches: image_tokens has counted"),
        ({"transforms": [NEXT, PATCH | {"exif_orientation": False}]}, "exif_orientation: image_tokens"),
        ({"transforms": [PATCH | {"rule": "gemma4", "max_patches": 280}]}, "such as 2520 for 280"),
        ({"transforms": [PATCH, {"kind": "normalize_image", "erase_probability": 0.5}]}, "erase_probability"),
        ({"transforms": [NEXT, PATCH, {"kind": "convention", "name": "tunix"}]}, "images that it never sees"),
        ({"method": "concat"}, "best_fit"),
    ],
)
def test_keys_that_cannot_work_are_refused(load, keys, problem):
    with pytest.raises(jpd.ConfigError, match=problem):
        load(varied(4), **keys).batch(0)


def test_a_pair_needs_a_rule():
    with pytest.raises(jpd.ConfigError, match=r"rule: .* gemma4 or naflex"):
        apply(PatchImage(), image=grey((8, 8)))
