"""The parts of scripts/train_maxtext.py that need no MaxText. scripts/check_maxtext.py runs the whole."""

import json
import sys
from types import ModuleType, SimpleNamespace

import pytest

import jax_pretrain_data as jpd
from for_maxtext import hooks, loaders
from for_maxtext.feeds import EvaluationFeed, TrainingFeed
from tests.support import DATA, ROOT, assert_same_batch, joined

LENGTHS = range(2, 13)
STRICT = {"kind": "convention", "name": "maxtext", "strict": True}


def maxtext_config(**changes):
    sizes = dict.fromkeys(["to_load", "to_train_on", "to_load_eval", "to_eval_on"], 4)
    keys = {key: default for key, (default, _) in loaders.FIXED.items()}
    keys |= {f"global_batch_size_{name}": rows for name, rows in sizes.items()}
    keys |= {"max_target_length": 16, "steps": 8, "eval_interval": 2, "eval_steps": -1}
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


def training(path, *overrides, **changes):
    return loaders.for_training(path, overrides, maxtext_config(**changes), None)


@pytest.mark.parametrize("overrides", [[], ["transforms.1={kind: convention, name: maxtext}"]])
def test_batches_are_the_configs_in_maxtexts_shape(path, overrides):
    shape = ["batch_size=4", "accumulation_steps=null", "packing.length=16"]
    expected = jpd.Loader.from_config(path, [*shape, f"transforms.1={json.dumps(STRICT)}"]).batch(3)
    assert_same_batch(training(path, *overrides).batch(3), expected)


BLEND = {"format": "megatron_blend", "data_path": [str(DATA / "megatron/a")], "length": 8, "samples": 40}


@pytest.mark.parametrize(
    ("overrides", "changes", "message"),
    [
        (["stages=[{step: 9, length: 32}]"], {}, "run.yaml: stages.0.length: MaxText has one shape"),
        (["stages=[{step: 1, skip: 1}, {step: 9, batch_size: 8}]"], {}, "stages.1.batch_size: MaxText has"),
        (["steps=7"], {}, "steps: MaxText's is 8, but .* ends after 7"),
        (["transforms.1={kind: convention, name: megatron}"], {}, "transforms.1.kind: .* once and last"),
        (["transforms.1={kind: sequence_layout, layout: zigzag, shards: 2}"], {}, "in zigzag order"),
        (["transforms=[]"], {}, "add next_token"),
        (
            [f"sources.data={json.dumps(BLEND | {'seed': 1})}", "packing=null", "transforms=[]"],
            {},
            "max_target_length: MaxText's is 16, but .* rows of 8 tokens",
        ),
        ([], {"vocab_size": 12}, "vocab_size: MaxText's is 12, but a row holds the id 12"),
        ([], {"packing": False}, "packing: MaxText's is false"),
        ([], {"max_segments_per_seq": 2}, "max_segments_per_seq: MaxText's is 2, but a row has"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(path, overrides, changes, message):
    with pytest.raises(jpd.ConfigError, match=message):
        joined(training(path, "steps=8", *overrides, **changes))


def test_rows_at_the_limit_on_segments_pass(path):
    packing = "packing={method: best_fit, max_segments: 2}"
    assert (
        joined(training(path, "steps=8", packing, max_segments_per_seq=2))["inputs_segmentation"].max() == 2
    )


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"enable_rampup_batch_size": True}, "enable_rampup_batch_size"),
        ({"data_shuffle_seed": 1}, "data_shuffle_seed"),
        ({"eval_interval": -1}, "eval_interval"),
        ({"global_batch_size_to_train_on": 2}, "per_device_batch_size"),
        ({"global_batch_size_to_eval_on": 2}, "eval_per_device_batch_size"),
    ],
)
def test_settings_of_maxtext_that_cannot_hold_are_refused(changes, key):
    loaders.check_settings(maxtext_config(), evaluates=True)
    with pytest.raises(jpd.ConfigError, match=f"^{key}: "):
        loaders.check_settings(maxtext_config(**changes), evaluates=True)


def test_the_page_lists_every_refused_setting():
    page = (ROOT / "docs/migrate/maxtext.md").read_text()
    assert [key for key in loaders.FIXED if f"`{key}`" not in page] == []


def test_without_another_config_the_held_out_records_are_evaluated(path):
    def ids(loader):
        rows = joined(loader)
        return set(rows["inputs"][rows["inputs_segmentation"] != 0].tolist())

    config = maxtext_config(steps=1, global_batch_size_to_load_eval=2)
    validation = loaders.for_validation(path, ["holdout=0.4"], [], config, None)
    trained = ids(loaders.for_training(path, ["holdout=0.4", "epochs=1", "remainder=pad"], config, None))
    assert validation.spec()["inputs"].shape == (2, 16)
    assert trained and ids(validation) == set(LENGTHS) - trained != set()


def test_each_evaluation_gives_every_target_once(path):
    overrides = ["epochs=1", "packing.method=none"]
    feed = EvaluationFeed(loaders.for_evaluation(path, overrides, maxtext_config(), None))
    for _ in range(2):
        feed.reset()
        rows = joined(feed)
        counted = rows["targets"][rows["targets_segmentation"] != 0]
        assert sorted(counted) == [n for n in LENGTHS for _ in range(n - 1)]
    with pytest.raises(jpd.ConfigError, match="never ends"):
        loaders.for_evaluation(path, [], maxtext_config(), None)
    with pytest.raises(jpd.ConfigError, match="eval_steps: MaxText would evaluate 2 of the 3"):
        loaders.for_evaluation(path, overrides, maxtext_config(eval_steps=2), None)


def test_the_position_is_that_of_the_step_however_much_is_built_ahead(path):
    loader = training(path, "prefetch=6", "threads=2")
    feed, resumed = TrainingFeed(loader), TrainingFeed(loader)
    for step in range(3):
        with feed.one_step(step):
            next(feed)
    resumed.local_iterator.set_state(feed.local_iterator.get_state())
    with resumed.one_step(3):
        assert_same_batch(next(resumed), loader.batch(3))
        next(resumed)  # as a MaxText would that read ahead
    for wrong, at in ((resumed, 5), (TrainingFeed(loader), 0)):
        with pytest.raises(jpd.ConfigError, match=f"step 4, but the loader at step {at}"), wrong.one_step(4):
            pass


def test_an_error_of_the_data_is_not_taken_for_its_end(path):
    feed = TrainingFeed(training(path, vocab_size=2))
    with pytest.raises(jpd.ConfigError, match="vocab_size"), feed.one_step(0):
        try:
            next(feed)
        except ValueError as error:
            raise RuntimeError("what MaxText raises to stop with status 0") from error


def test_a_maxtext_whose_hooks_have_moved_is_refused(monkeypatch):
    for module_path, functions in hooks.HOOKS.values():
        monkeypatch.setitem(sys.modules, module_path, module := ModuleType(module_path))
        for name, parameters in functions.items():
            setattr(module, name, eval(f"lambda {', '.join(parameters.split())}: None"))
    maxtext = hooks.find()
    maxtext.positions.for_save = lambda step, data_iterator, expansion_factor_real_data: None
    with pytest.raises(hooks.UnfitMaxText, match=r"grain_utility has no for_save\(data_iterator, "):
        hooks.find()
    del maxtext.pipelines.create_data_iterator
    with pytest.raises(hooks.UnfitMaxText, match="has no create_data_iterator"):
        hooks.find()
    monkeypatch.setitem(sys.modules, maxtext.train.__name__, None)
    with pytest.raises(hooks.UnfitMaxText, match="cannot be imported .* Install maxtext==0.2.7"):
        hooks.find()
    hooks.attach(maxtext, None)
    with pytest.raises(hooks.UnfitMaxText, match="does not read from create_data_iterator"):
        maxtext.train.training_loop_iteration({}, {"data_iterator": iter([]), "step": 0}, {})
