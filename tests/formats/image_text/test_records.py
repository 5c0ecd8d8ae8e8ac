import pickle

import grain
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats.image_text.captions import TEMPLATES
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data.sources import ImageTextTsv
from jax_pretrain_data.transforms import AugmentImage, DecodeImage, NormalizeImage, TokenizeText
from samples import images as sample
from tests.image_support import encoded, image_lines, picture, write_lines, write_pairs
from tests.support import ROOT, assert_same_batch, joined

JPEGS = [encoded(picture(seed=seed)) for seed in range(8)]
CAPTIONS = [[f"first {i}", f"second {i}"] for i in range(8)]
TRANSFORMS = [
    DecodeImage(size=16),
    AugmentImage(policy="rand-m9-mstd0.5-inc1"),
    TokenizeText(length=12, tokenizer={"path": "bytes"}),
    NormalizeImage(erase_probability=0.5),
]


def classified(source, class_id, name="owl"):
    return {"task": "classification", "source": source, "class_id": class_id, "class_name": name}


def record(folder, text, **options):
    row = ImageTextTsv(path=write_pairs(folder, [text]), **options)[0]
    return row["text"], row["class_ids"]


def loader(source, **keys):
    sources = source if isinstance(source, dict) else {"pairs": source}
    return jpd.Loader(sources=sources, **{"transforms": TRANSFORMS, "batch_size": 4, "epochs": 1, **keys})


@pytest.fixture
def pairs(tmp_path):
    return ImageTextTsv(path=write_pairs(tmp_path, [{"captions": one} for one in CAPTIONS], JPEGS))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ({"captions": "a cat", "tags": ["x"]}, (["a cat"], 0)),
        ({"captions": ["a", "b"], "queries": ["unasked"]}, (["a", "b"], 0)),
        ({"tags": ["red, ripe", "a+b"]}, (["a red ripe {x}", "a a b {x}", "red ripe!", "a b!"], 0)),
        (classified("pets", 0), (["a owl {x}", "owl!"], 1)),
        (classified("pets", 9), (["a owl {x}", "owl!"], 10)),
        (classified("birds", 0, ["tit"]), (["a tit {x}", "tit!"], 11)),
    ],
)
def test_kinds_of_text(tmp_path, text, expected):
    prompts = write_lines(tmp_path / "prompts.txt", ["\ufeffa {} {x}\r", "", "{}!"])
    assert record(tmp_path, text, class_sets={"pets": 10, "birds": 5}, prompts=prompts) == expected


def test_prompts_and_queries(tmp_path):
    texts, _ = record(tmp_path / "a", {"tags": "owl"})
    assert texts[0] == "an image of owl." and len(set(texts)) == len(TEMPLATES) == 24
    assert record(tmp_path / "b", {"tags": "c++"}, prompts=False) == (["c++"], 0)
    asked = {"captions": ["t", "u"], "queries": ["a", "b"]}
    assert record(tmp_path / "c", asked, prepend_queries=True) == (["a b , t", "a b , u"], 0)
    with pytest.raises(jpd.DataError, match="p.txt line 2: got 'no place'"):
        record(tmp_path / "d", asked, prompts=write_lines(tmp_path / "p.txt", ["{}", "no place"]))
    with pytest.raises(jpd.ConfigError, match="^prompts: there is no file"):
        record(tmp_path / "e", asked, prompts="none")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"captions": "cut', "is not valid JSON"),
        ("a bare caption", "set text_format to plain"),
        ("[" * 100_000, "is not valid JSON"),
        ('{"captions": "\udce9"}', "not valid UTF-8"),
        ({"captions": "\ud800"}, "must be a text"),
        ({"caption": "x"}, 'object with "captions"'),
        (["x"], 'object with "captions"'),
        ({"captions": []}, "one or more"),
        ({"captions": ["a", None]}, "must be a text"),
        (classified("pet", 0), "class_sets does not list.*Did you mean 'pets'"),
        (classified("pets", 10), "from 0 to 9"),
        (classified("pets", "3"), "must be an integer"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_text_names_its_file_and_line(tmp_path, text, message):
    with pytest.raises(jpd.DataError, match=f"text.tsv line 1, .*{message}"):
        record(tmp_path, text, class_sets={"pets": 10})


def test_a_tab_in_a_plain_caption_is_not_passed_over(tmp_path):
    with pytest.raises(jpd.DataError, match="more than two columns"):
        record(tmp_path, "a\tb", text_format="plain")


def test_a_cut_jpeg_and_bad_base64_are_named_or_masked(pairs, tmp_path):
    clean = joined(loader(pairs, shuffle=False))
    lines = image_lines([*JPEGS[:2], JPEGS[2][:-100], *JPEGS[3:]])
    lines[5] = lines[5][:50] + "*" + lines[5][51:]
    write_lines(tmp_path / "image.tsv", lines)
    strict = loader(pairs, shuffle=False)
    with pytest.raises(jpd.DataError, match="image.tsv line 3: the JPEG is cut off"):
        strict.batch(0)
    with pytest.raises(jpd.DataError, match="image.tsv line 6: .* not valid base64"):
        strict.batch(1)

    tolerant = loader(pairs, shuffle=False, bad_records="mask")
    batches = iter(tolerant)
    masked = joined(batches)
    real = masked["row_mask"]
    assert len(tolerant) == 2 and np.flatnonzero(~real).tolist() == [2, 5]
    assert batches.metrics()["bad_records"] == 2
    assert_same_batch(*({name: field[real] for name, field in one.items()} for one in (masked, clean)))
    assert not masked["images"][~real].any() and not masked["segment_ids"][~real].any()


def test_a_batch_takes_one_read_of_each_file(pairs, monkeypatch):
    opened, read, original = loader(pairs), [], File.read_ranges
    opened.batch(0)
    monkeypatch.setattr(
        File, "read_ranges", lambda file, *args: read.append(file.name) or original(file, *args)
    )
    opened.batch(1)
    assert read == ["image.tsv", "text.tsv"]


def test_rows_are_traced_to_their_shards(tmp_path):
    for shard in (0, 1):
        write_pairs(tmp_path / str(shard), [{"captions": f"{shard}{i}"} for i in range(3)], JPEGS[:3])
    shuffled = loader(ImageTextTsv(path=tmp_path, records=(1, 6)), batch_size=5)
    captions = [bytes(ids[:2].tolist()).decode() for ids in shuffled.batch(0)["input_ids"]]
    assert captions == [f"{span.file.split('/')[-2]}{span.record}" for (span,) in shuffled.trace(0)]
    assert sorted(captions) == ["01", "02", "10", "11", "12"]


def test_a_state_refuses_other_labels_or_prompts(pairs):
    def batches(**options):
        return iter(loader(ImageTextTsv(path=pairs.path, **{"class_sets": {"a": 1, "b": 2}, **options})))

    next(saved := batches())
    batches().set_state(saved.get_state())
    for options in ({"class_sets": {"b": 2, "a": 1}}, {"prompts": False}):
        with pytest.raises(jpd.ConfigError):
            batches(**options).set_state(saved.get_state())


def test_parquet_and_foreign_sources_give_the_same_batches(pairs, tmp_path):
    expected = joined(loader(pairs))
    del expected["class_ids"]
    photos = [{"bytes": data, "path": "x.jpg"} for data in JPEGS]  # as Hugging Face stores them
    pq.write_table(pa.table({"photo": photos, "alt": CAPTIONS}), tmp_path / "a.parquet")
    parquet = jpd.sources.Arrow(path=tmp_path / "a.parquet", columns={"image": "photo", "text": "alt"})
    foreign = [{"image": image, "text": text} for image, text in zip(JPEGS, CAPTIONS, strict=True)]
    assert_same_batch(joined(loader(foreign)), expected)
    in_order = joined(loader(foreign, shuffle=False))
    assert_same_batch(joined(loader(parquet, shuffle=False)), in_order)


def test_tfds_features_through_our_source_and_through_tfds_own(tmp_path):
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True

    class Photos(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        code_path = None  # TFDS would look for this file through a package that it does not install.

        def _info(self):
            features = {"image": tfds.features.Image(), "text": tfds.features.Sequence(tfds.features.Text())}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, {"image": JPEGS[i], "text": CAPTIONS[i]}) for i in range(8))

    builder = Photos(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    keys = {"shuffle": False, "transforms": [DecodeImage(size=40), TRANSFORMS[2]]}
    ours = joined(loader(jpd.sources.Tfds(path=builder.data_dir), **keys))
    assert_same_batch(ours, joined(loader(builder.as_data_source(split="train"), **keys)))  # arrays and bytes
    assert ours["images"].shape == (8, 40, 40, 3) and len({ids.tobytes() for ids in ours["input_ids"]}) == 8


def test_sources_with_and_without_classes_can_be_mixed(tmp_path):
    source = ImageTextTsv(path=write_pairs(tmp_path, [classified("a", 2)], JPEGS[:1]), class_sets={"a": 3})
    web = [{"image": JPEGS[1], "text": "b", "url": "left out"}]
    batch = loader({"web": web, "classes": source}, batch_size=2, shuffle=False).batch(0)
    assert batch["class_ids"].tolist() == [0, 3] and batch["row_mask"].all()


def test_source_and_transforms_in_a_grain_pipeline_of_your_own(pairs):
    assert len(pairs) == 8
    rows = grain.MapDataset.source(pickle.loads(pickle.dumps(pairs))).seed(0).apply(TRANSFORMS)
    batch = rows.batch(8)[0]
    shapes = {"images": (8, 16, 16, 3), "input_ids": (8, 12), "segment_ids": (8, 12), "class_ids": (8,)}
    assert {name: field.shape for name, field in batch.items()} == shapes
    assert (batch["images"][3] == rows[3]["images"]).all()


def test_the_recipes(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SHARDS", {"train": (2, 40), "eval": (1, 70)})
    monkeypatch.chdir(tmp_path)
    sample.write(tmp_path / "data/sample/images")
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    train = ROOT / "configs/image_text.yaml"
    batch = jpd.Loader.from_config(train, sharding=sharding).batch(3)
    assert_same_batch(batch, jpd.Loader.from_config(train).batch(3))
    assert batch["class_ids"].min() == 0 < batch["class_ids"].max() <= 24

    one, other = (
        joined(jpd.Loader.from_config(ROOT / "configs/image_text_eval.yaml", [f"seed={seed}"]))
        for seed in (0, 1)
    )
    assert_same_batch(one, other)
    assert one["row_mask"].tolist() == [True] * 70 + [False] * 58
