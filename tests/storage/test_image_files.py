"""Images that are files of their own, in buckets and on the Hub."""

import json
import threading

import pytest

import jax_pretrain_data as jpd
from tests.image_support import write_grey
from tests.storage.test_formats import assert_interchangeable

pytestmark = pytest.mark.xdist_group("emulators")


def batch(source, size, **keys):
    transforms = [jpd.transforms.DecodeImage(size=1)]
    return jpd.Loader(
        sources={"a": source}, transforms=transforms, batch_size=size, shuffle=False, **keys
    ).batch(0)


def write_set(folder, paths):
    for level in range(1, 5):
        write_grey(folder / "set" / f"{level}.png", level)
    write_grey(folder / "secret.png", 200)
    (folder / "set" / "a.jsonl").write_text("".join(json.dumps({"image": path}) + "\n" for path in paths))
    return folder


@pytest.mark.parametrize("name", ["s3", "hub"])
def test_paths_stay_in_their_folder(name, request, tmp_path):
    store = request.getfixturevalue(name)
    url = store.upload(tmp_path)
    paths = ["1.png", f"{url}/set/2.png", "../secret.png", f"{url}/set/../secret.png"]
    paths += [f"{store.url}-other/set/1.png", "../../../../1.png", f"{tmp_path}/secret.png"]
    source = jpd.sources.Json(path=f"{store.upload(write_set(tmp_path, paths))}/set/a.jsonl")
    found = batch(source, 7, storage=store.storage(), bad_records="mask")
    assert found["images"][:, 0, 0, 0].tolist() == [1, 2, 0, 0, 0, 0, 0]


def test_a_batchs_images_are_fetched_at_once_with_their_sources_own_storage(s3, proxy, tmp_path):
    root = s3.upload(write_set(tmp_path, [f"{level}.png" for level in range(1, 5)])) + "/set"
    all_are_asked_for = threading.Barrier(4, timeout=60)

    def hold(request):
        if request.command == "GET" and ".png" in request.path:
            all_are_asked_for.wait()

    proxy.fault = hold
    source = jpd.sources.Json(path=tmp_path / "set/a.jsonl", image_root=root, storage=s3.storage(proxy.port))
    assert batch(source, 4)["images"][:, 0, 0, 0].tolist() == [1, 2, 3, 4]
    assert sorted(request.split()[0] for request in proxy.requests) == ["GET"] * 4 + ["HEAD"] * 4


@pytest.mark.parametrize("name", ["s3", "az", "hub"])
def test_an_image_folder_is_as_on_a_disk(name, request, tmp_path):
    for level, image in enumerate(["a/1", "a/deep/2", "b c/3", "b c/4", "d/5", ".hidden/6"]):
        write_grey(tmp_path / f"{image}.png", level)
        (tmp_path / f"{image}.txt").write_text(image)
    store = request.getfixturevalue(name)

    def loader(path, **keys):
        transforms = [jpd.transforms.DecodeImage(size=1), jpd.transforms.TokenizeText(length=9)]
        keys |= {"transforms": transforms, "tokenizer": {"path": "bytes"}, "batch_size": 4}
        return jpd.Loader(sources={"a": jpd.sources.ImageFolder(path=path)}, **keys)

    assert_interchangeable(loader(tmp_path), loader(store.upload(tmp_path), storage=store.storage()))


def test_a_mapping_on_the_hub_names_no_local_file(hub, tmp_path):
    write_set(tmp_path, [{"path": "1.png"}, {"path": f"{tmp_path}/secret.png"}])
    found = batch(jpd.sources.Json(path=f"{hub.upload(tmp_path)}/set/a.jsonl"), 2, bad_records="mask")
    assert found["images"][:, 0, 0, 0].tolist() == [1, 0]


def test_a_bucket_shows_edited_captions_and_the_splits_beside(s3, tmp_path):
    for image in ("train/a/1", "train/b/1", "val/b/1"):
        write_grey(tmp_path / f"{image}.png", 1)
        (tmp_path / f"{image}.txt").write_text("good")
    url = s3.upload(tmp_path)

    def count(split):
        return len(
            jpd.sources.ImageFolder(path=f"{url}/{split}", where={"text": "good"}, storage=s3.storage())
        )

    assert count("train") == 2
    s3.put(f"{url}/train/b/1.txt".removeprefix(f"{s3.url}/"), b"poor")
    assert count("train") == 1
    with pytest.raises(jpd.ConfigError, match="lacks the class 'a'"):
        count("val")
