import shutil

import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from tests.support import assert_same_batch, state_after

pytestmark = pytest.mark.xdist_group("emulators")


@pytest.mark.parametrize("recipe", ["gpt", "sft", "roberta", "mixture"])
def test_an_export_resumes_the_original_with_no_data_cache_or_hub(
    checkout, s3, tmp_path, monkeypatch, recipe
):
    shutil.copytree(checkout / "data", tmp_path / "data")
    keys = yaml.safe_load((checkout / f"configs/{recipe.replace('mixture', 'gpt')}.yaml").read_text())
    if recipe == "mixture":
        corpora = {"format": "megatron", "path": "data/sample/megatron"}
        keys["sources"] |= {
            "stored": corpora,
            "whole": corpora | {"packing": {"method": "best_fit", "overlong": "split"}},
        }
        keys["weights"] = dict.fromkeys(keys["sources"], 1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JPD_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    original = jpd.Loader.from_config("run.yaml")
    states, expected = (
        [state_after(original, steps) for steps in (2, 4)],
        [(original.batch(n), original.trace(n)) for n in (2, 3)],
    )
    assert main(["prepare", "--config=run.yaml", "--export=out"]) == 0
    s3.upload(tmp_path / "out", "copied")
    for folder in ("data", "cache", "out"):
        shutil.rmtree(folder)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    storage = s3.storage()
    for name, key in {
        "ENDPOINT_URL": "endpoint",
        "ACCESS_KEY_ID": "access_key_id",
        "SECRET_ACCESS_KEY": "secret_access_key",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", storage[key])
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    exported = jpd.Loader.from_config(f"{s3.url}/copied/config.yaml", ["cache=require"])
    batches = iter(exported)
    batches.set_state(states[0])
    for step, (batch, trace) in enumerate(expected, 2):
        assert_same_batch(next(batches), batch)
        assert exported.trace(step) == trace
    assert batches.get_state() == states[1]


def test_a_start_reads_no_file_of_data_and_needs_no_cache(s3, proxy, tmp_path):
    for number in range(12):
        (tmp_path / f"{number}.jsonl").write_text(f'{{"text": "text {number}", "n": {number}}}\n' * 20)
    source = {"format": "json", "path": f"{tmp_path}/*.jsonl", "where": {"n": {"min": 1}}}
    keys = {"tokenizer": {"path": "bytes"}, "packing": {"method": "best_fit", "length": 32}, "batch_size": 4}
    keys |= {"holdout": 0.2, "storage": s3.storage(proxy.port)}
    excluding = source | {"exclude": [{"file": "3.jsonl", "record": 1}]}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys | {"sources": {"s": excluding}}))
    assert main(["prepare", f"--config={tmp_path}/run.yaml", f"--export={s3.url}/out", "--workers=1"]) == 0
    proxy.requests.clear()
    prepared = source | {"format": "prepared", "path": f"{s3.url}/out/s"}
    loader = jpd.Loader(sources={"s": prepared}, cache_dir=tmp_path / "run.yaml/unwritable", **keys)
    assert len(proxy.requests) <= 6 and all(request.startswith("GET") for request in proxy.requests)
    assert_same_batch(loader.batch(1), jpd.Loader.from_config(tmp_path / "run.yaml").batch(1))
