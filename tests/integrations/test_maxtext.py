"""The parts of the MaxText adapter that need no MaxText. scripts/check_maxtext.py runs the whole."""

import ast
import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from jax_pretrain_data._src.integrations import maxtext as adapter
from jax_pretrain_data._src.loader.colocated import ColocatedGraph
from tests.support import DATA, ROOT, assert_same_batch, causal_loader, joined

LENGTHS = range(2, 13)
STRICT = {"kind": "convention", "name": "maxtext", "strict": True}


def maxtext_config(**changes):
    sizes = dict.fromkeys(["to_load", "to_train_on", "to_load_eval", "to_eval_on"], 4)
    keys = {key: default for key, (default, _) in adapter.FIXED.items()}
    keys |= {f"global_batch_size_{name}": rows for name, rows in sizes.items()}
    keys |= {"max_target_length": 16, "steps": 8, "eval_interval": -1, "eval_steps": -1}
    keys |= {"logical_axis_rules_for_eval": "for evaluation", "colocated_python_data_input": False}
    return SimpleNamespace(**keys | {"vocab_size": 13, "packing": True, "max_segments_per_seq": -1} | changes)


@pytest.fixture
def path(tmp_path):
    """Record n holds the id n, n times."""
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"input_ids": [n] * n}) for n in LENGTHS))
    keys = {
        "sources": {"data": {"format": "json", "path": "${config}/data.jsonl"}},
        "packing": {"method": "concat", "length": 5},
        "transforms": [{"kind": "next_token"}],
        "batch_size": 3,
        "accumulation_steps": 3,
        "remainder": "drop",
    }
    (tmp_path / "run.yaml").write_text(json.dumps(keys))
    return str(tmp_path / "run.yaml")


def sharding(config, mesh, rules=None):
    return NamedSharding(mesh, PartitionSpec(None if rules else ("data",)))


def feeds(*flags, **changes):
    mesh = Mesh(np.array(jax.devices()[:1]), ("data",))
    return adapter.open_feeds(adapter.Data(*flags), sharding, maxtext_config(**changes), mesh)


def training(path, *overrides, **changes):
    return feeds(path, overrides, **changes)[0]


@pytest.mark.parametrize("colocated", [False, True])
@pytest.mark.parametrize("overrides", [[], ["transforms.1={kind: convention, name: maxtext}"]])
def test_batches_are_the_configs_in_maxtexts_shape(path, overrides, colocated):
    shape = ["batch_size=4", "accumulation_steps=null", "packing.length=16"]
    expected = jpd.Loader.from_config(path, [*shape, f"transforms.1={json.dumps(STRICT)}"]).batch(0)
    feed = training(path, *overrides, colocated_python_data_input=colocated)
    assert_same_batch(next(feed), expected)
    assert isinstance(feed.local_iterator._graph, ColocatedGraph) == colocated


BLEND = {"format": "megatron_blend", "data_path": [str(DATA / "megatron/a")], "length": 8, "samples": 40}


@pytest.mark.parametrize(
    ("overrides", "changes", "message"),
    [
        (["stages=[{step: 9, length: 32}]"], {}, "run.yaml: stages.0.length: MaxText has one shape"),
        (["stages=[{step: 1, skip: 1}, {step: 9, batch_size: 8}]"], {}, "stages.1.batch_size: MaxText has"),
        (["steps=7"], {}, "steps: MaxText's is 8, but .* ends after 7"),
        (["transforms.1={kind: convention, name: megatron}"], {}, "transforms.1.kind: .* once and last"),
        (["transforms.1={kind: sequence_layout, layout: zigzag, shards: 1}"], {}, "in zigzag order"),
        (["transforms=[]"], {}, "add next_token"),
        (
            [f"sources.data={json.dumps(BLEND | {'seed': 1})}", "packing=null", "transforms=[]"],
            {},
            "max_target_length: MaxText's is 16, but .* rows of 8 tokens",
        ),
        ([], {"vocab_size": 12}, "data.jsonl.* holds the id 12, but `vocab_size` is 12"),
        (["vocab_size=99"], {"vocab_size": 12}, "`vocab_size` is 12"),
        (["vocab_size=11"], {}, "`vocab_size` is 11"),
        (["stages=3"], {}, "stages: got 3"),
        ([], {"packing": False}, "packing: MaxText's is false"),
        ([], {"max_segments_per_seq": 2}, "max_segments_per_seq: MaxText's is 2, but a row can have"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_at_the_start(path, overrides, changes, message):
    with pytest.raises((jpd.ConfigError, jpd.DataError), match=message):
        training(path, "steps=8", *overrides, **changes)


def test_rows_at_the_limit_on_segments_pass(path):
    packing = "packing={method: best_fit, max_segments: 2}"
    assert (
        joined(training(path, "steps=8", packing, max_segments_per_seq=2))["inputs_segmentation"].max() == 2
    )
    assert joined(training(path, "steps=8", max_segments_per_seq=7))["inputs_segmentation"].max() > 2


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"enable_rampup_batch_size": True}, "enable_rampup_batch_size"),
        ({"data_shuffle_seed": 1}, "data_shuffle_seed"),
        ({"eval_interval": -1}, "eval_interval"),
        ({"elastic_min_slice_count": 1}, "elastic_min_slice_count"),
        ({"global_batch_size_to_train_on": 2}, "per_device_batch_size"),
        ({"global_batch_size_to_eval_on": 2}, "eval_per_device_batch_size"),
    ],
)
def test_settings_of_maxtext_that_cannot_hold_are_refused(path, changes, key):
    with pytest.raises(jpd.ConfigError, match=f"^{key}: "):
        feeds(path, [], path, ["epochs=1"], **{"eval_interval": 2} | changes)


def test_the_page_lists_every_refused_setting():
    page = (ROOT / "docs/migrate/maxtext.md").read_text()
    assert [key for key in adapter.FIXED if f"`{key}`" not in page] == []


def test_without_another_config_the_held_out_records_are_evaluated(path):
    def ids(rows):
        return set(rows["inputs"][rows["inputs_segmentation"] != 0].tolist())

    sizes = dict.fromkeys(["global_batch_size_to_load_eval", "global_batch_size_to_eval_on"], 2)
    feed, evaluation = feeds(
        path, ["holdout=0.4", "epochs=1", "remainder=pad"], steps=1, eval_interval=2, **sizes
    )
    trained, batches = ids(joined(feed)), list(evaluation)
    assert batches[0]["inputs"].shape == (2, 16) and batches[0]["inputs"].sharding.spec == PartitionSpec(None)
    assert trained and ids(joined(batches)) == set(LENGTHS) - trained != set()


def test_each_evaluation_gives_every_target_once(path):
    overrides = ["epochs=1", "packing.method=none"]
    _, feed = feeds(path, [], path, overrides, eval_interval=2)
    for _ in range(2):
        feed.reset()
        rows = joined(feed)
        counted = rows["targets"][rows["targets_segmentation"] != 0]
        assert sorted(counted) == [n for n in LENGTHS for _ in range(n - 1)]
    with pytest.raises(jpd.ConfigError, match="never ends"):
        feeds(path, [], path, eval_interval=2)
    with pytest.raises(jpd.ConfigError, match="eval_steps: MaxText would evaluate 2 of the 3"):
        feeds(path, [], path, overrides, eval_interval=2, eval_steps=2)


def test_the_position_is_that_of_the_step_however_much_is_built_ahead(path):
    feed, resumed, fresh = (training(path, "prefetch=6", "threads=2") for _ in range(3))
    for step in range(3):
        with feed.one_step(step):
            next(feed)
    resumed.local_iterator.set_state(feed.local_iterator.get_state())
    with resumed.one_step(3):
        assert_same_batch(next(resumed), next(feed))
        next(resumed)  # as a MaxText would that read ahead
    for wrong, at in ((resumed, 5), (fresh, 0)):
        with pytest.raises(jpd.ConfigError, match=f"step 4, but the loader at step {at}"), wrong.one_step(4):
            pass


def test_an_error_of_the_data_is_not_taken_for_its_end(path):
    feed = adapter.TrainingFeed(causal_loader([[1, 2, 3]] * 9, 4, vocab_size=3))
    with pytest.raises(jpd.DataError, match="vocab_size"), feed.one_step(0):
        try:
            next(feed)
        except ValueError as error:
            raise RuntimeError("what MaxText raises to stop with status 0") from error


def test_a_maxtext_whose_hooks_have_moved_is_refused(monkeypatch):
    for module_path, functions in adapter.HOOKS.items():
        monkeypatch.setitem(sys.modules, module_path, module := ModuleType(module_path))
        for name, parameters in functions.items():
            setattr(module, name, eval(f"lambda {', '.join(parameters.split())}: None"))
    maxtext = adapter.find_maxtext()
    maxtext.grain_utility.for_save = lambda step, data_iterator, expansion_factor_real_data: None
    with pytest.raises(jpd.ConfigError, match=r"grain_utility has no for_save\(data_iterator, "):
        adapter.find_maxtext()
    del maxtext.input_pipeline_interface.create_data_iterator
    with pytest.raises(jpd.ConfigError, match="has no create_data_iterator"):
        adapter.find_maxtext()
    monkeypatch.setitem(sys.modules, maxtext.train.__name__, None)
    with pytest.raises(jpd.ConfigError, match="cannot be imported .* Install maxtext==0.2.7"):
        adapter.find_maxtext()
    adapter.attach(maxtext, None)
    with pytest.raises(jpd.ConfigError, match="does not read from create_data_iterator"):
        maxtext.train.training_loop_iteration({}, {"data_iterator": iter([]), "step": 0}, {})


def test_the_adapter_uses_only_public_names():
    nodes = list(ast.walk(ast.parse(Path(adapter.__file__).read_text())))
    assert not [node for node in nodes if isinstance(node, ast.ImportFrom) and "pretrain" in node.module]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]
    assert {ast.unparse(node.value) for node in attributes if node.attr != "__name__"} == {"self", "os"}


def test_without_maxtext_the_command_says_what_to_install(path):
    command = [sys.executable, "-m", "jax_pretrain_data.maxtext", f"--config={path}", "steps=1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1 and done.stderr.rstrip().endswith("Install maxtext==0.2.7.")
