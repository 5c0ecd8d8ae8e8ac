"""The whole script, in this process. tests/multihost runs it on several."""

import math

import pytest

import train
from tests.training.support import read_metrics, trainer_flags, write_config

LINES = [f"{number} green bottles hanging on the wall" for number in range(20)]
STAGES = [{"step": 6, "batch_size": 8, "accumulation_steps": 2}]


@pytest.fixture
def run(tmp_path):
    config = write_config(tmp_path, "train", LINES, batch_size=2, stages=STAGES)

    def run(**flags):
        (metrics := tmp_path / "metrics.jsonl").write_text("")
        flags = {"config": config, "mesh_sequence": 2, "mesh_model": 2, "metrics_file": str(metrics)} | flags
        with trainer_flags(**flags):
            train.main(["train.py"])
        return metrics

    return run


def losses(metrics):
    return {step: entry["loss"] for step, entry in read_metrics(metrics).items()}


def test_a_resumed_run_has_exactly_the_unbroken_ones_losses_across_a_change_of_shape(run, tmp_path, capsys):
    unbroken = losses(run(steps=12))
    assert unbroken[12] < 0.75 * unbroken[1]
    assert "of their time waiting for data" in capsys.readouterr().out
    first, second = (losses(run(steps=steps, checkpoint_dir=str(tmp_path / "saved"))) for steps in (4, 12))
    assert list(second) == list(range(5, 13))
    assert first | second == unbroken


def test_the_long_run_trains_through_its_change_of_length_and_resumes_across_it(
    run, checkout, tmp_path, capsys
):
    shorter = ["tokens=20K", "stages.0.tokens=4K", "stages.1.tokens=12K"]  # The rows grow after three steps.
    flags = {"config": "configs/long_run.yaml", "set": shorter}
    metrics = run(**flags)
    unbroken, evaluation = losses(metrics), read_metrics(metrics, "eval")[5]
    assert list(evaluation["sources"]) == ["web/edu", "web/wiki", "code", "books"]
    assert "batches of 8 x 512" in capsys.readouterr().out
    parts = [
        losses(run(**flags, steps=steps, checkpoint_dir=str(tmp_path / "saved"))) for steps in (2, 4, None)
    ]
    assert [list(part) for part in parts] == [[1, 2], [3, 4], [5]]
    assert parts[0] | parts[1] | parts[2] == unbroken


def test_splash_gives_the_losses_of_dense_attention_and_resumes_its_checkpoint(run, tmp_path):
    transforms = [
        {"kind": "next_token"},
        {"kind": "sequence_layout", "layout": "document_zigzag", "shards": 2},
    ]
    keys = {"batch_size": 2, "packing": {"method": "concat", "length": 256}, "transforms": transforms}
    flags = {"config": write_config(tmp_path, "long", LINES, **keys), "layers": 1}
    dense = losses(run(**flags, steps=4))
    flags["checkpoint_dir"] = str(tmp_path / "saved")
    run(**flags, steps=1)
    splash = losses(run(**flags, steps=4, attention="splash"))
    assert splash == pytest.approx({step: dense[step] for step in (2, 3, 4)}, rel=1e-4)


def test_evaluation_counts_each_target_once(run, tmp_path):
    lines = ["a", "bb", "a longer line", "cc", "d"]
    keys = {"batch_size": 4, "epochs": 1, "packing": {"method": "none", "length": 16}}
    metrics = run(steps=3, eval_every=2, eval_config=write_config(tmp_path, "eval", lines, **keys))
    counts = {step: entry["token_count"] for step, entry in read_metrics(metrics, "eval").items()}
    assert counts == {2: 19, 3: 19}


def test_each_source_gets_the_loss_that_it_has_alone(run, tmp_path, capsys):
    keys = {"batch_size": 4, "epochs": 1, "packing": {"method": "none", "length": 16}}
    alone = write_config(tmp_path, "eval", ["a", "bb", "a longer line"], **keys)
    (tmp_path / "more.txt").write_text("12345\n678\n")
    more = f"sources.more={{format: text, path: {tmp_path / 'more.txt'}}}"
    one, both = (
        read_metrics(run(steps=1, eval_config=alone, eval_set=sets), "eval")[1] for sets in ([], [more])
    )
    assert both["sources"]["text"]["loss"] == pytest.approx(one["loss"], rel=1e-5)
    assert [figures["token_count"] for figures in (*both["sources"].values(), both)] == [16, 8, 24]
    assert f"loss {both['sources']['more']['loss']:.4f}  on 'more'" in capsys.readouterr().out


def test_each_held_out_source_gets_its_bits_per_byte(run, tmp_path, capsys):
    keys = {"batch_size": 4, "holdout": 0.5, "tokenizer": {"path": "bytes", "bos_id": 257}}
    keys["transforms"] = [{"kind": "next_token"}, {"kind": "count_bytes"}]
    config = write_config(tmp_path, "bits", [f"猫{number:02}" for number in range(20)], **keys)
    (tmp_path / "more.txt").write_text("".join(f"{number:02}\n" for number in range(20)))
    more = f"sources.more={{format: text, path: {tmp_path / 'more.txt'}}}"
    sources = read_metrics(run(config=config, steps=1, set=[more]), "eval")[1]["sources"]
    for name, size in (("text", 5), ("more", 2)):  # The end token has a loss too, and no bytes.
        expected = sources[name]["loss"] * (size + 1) / size / math.log(2)
        assert sources[name]["bits_per_byte"] == pytest.approx(expected, rel=1e-5)
    assert f"bits per byte {sources['more']['bits_per_byte']:.4f}  on 'more'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"heads": 1}, "UnfitRun: --heads: it is 1, but"),
        ({"set": ["seed=1"]}, "ConfigError: seed: it was 0, and is now 1."),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(run, tmp_path, capsys, flags, message):
    run(steps=1, checkpoint_dir=str(tmp_path / "saved"))
    with pytest.raises(SystemExit, match="1"):
        run(steps=2, checkpoint_dir=str(tmp_path / "saved"), **flags)
    printed = capsys.readouterr().err
    assert message in printed and "Traceback" not in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mesh_data": 3}, "is 3 x 2 x 2, but the device count is 8"),
        ({"width": 6}, "--width: it is 6"),
        ({"process_id": 0}, "Give all three"),
        ({"set": ["batch_sise=4"]}, "Did you mean 'batch_size'?"),
        ({"set": ["transforms=[]"]}, "The trainer needs targets, loss_weights"),
        ({"vocab_size": 100}, "--vocab_size: the model has 100 tokens"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(run, capsys, flags, message):
    with pytest.raises(SystemExit, match="1"):
        run(steps=1, **flags)
    printed = capsys.readouterr().err
    assert message in printed and "Traceback" not in printed


def test_an_endless_evaluation_is_refused(run, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run(eval_config=str(tmp_path / "train.yaml"))
    assert "never ends. Add --eval_set=epochs=1." in capsys.readouterr().err
