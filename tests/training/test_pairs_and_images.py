"""DPO, a student and a vision-language model learn the same from packed rows as from each record alone."""

import jax
import numpy as np
import pytest

import train
from tests.training.support import (
    FURTHER_TASKS,
    assert_close,
    batch_of,
    gradients,
    read_metrics,
    sharding_of,
    tiny_model,
    trainer_flags,
    write_pairs_and_pictures,
)

forward = jax.jit(lambda model, batch: model(batch))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_pairs_and_pictures(folder := tmp_path_factory.mktemp("further"))
    return folder


@pytest.mark.parametrize("name", FURTHER_TASKS)
def test_packed_rows_give_the_loss_and_gradients_of_their_records_alone(folder, name):
    model, sharding = tiny_model(FURTHER_TASKS[name]), sharding_of(np.reshape(jax.devices(), (2, 4)))
    expected = gradients(model, batch_of(name, folder, "none"))
    assert any(np.abs(leaf).max() > 1e-3 for leaf in jax.tree.leaves(expected[0]))
    for layout in (None, "zigzag", "striped", "document_zigzag"):
        packed = batch_of(name, folder, "best_fit", layout, sharding)
        assert packed["segment_ids"].max() > 2
        assert_close(gradients(model, packed), expected)


def test_the_preference_is_dpos_margin(folder):
    model, batch = tiny_model(FURTHER_TASKS["pairs"]), batch_of("pairs", folder, "none")
    reference = jax.tree.unflatten(jax.tree.structure(model.policy), jax.tree.leaves(model.reference))

    def log_ratio(one):
        chances = np.asarray(jax.nn.log_softmax(forward(one, batch)["token"]))
        of_targets = (
            np.take_along_axis(chances, batch["targets"][..., None], -1)[..., 0] * batch["loss_weights"]
        )
        return of_targets.sum(1, where=batch["segment_ids"] == 1) - of_targets.sum(
            1, where=batch["segment_ids"] == 2
        )

    assert_close(
        forward(model, batch)["preference"][:, 0], 0.1 * (log_ratio(model.policy) - log_ratio(reference))
    )


def test_the_students_loss_is_its_divergence_from_the_teacher(folder):
    model, batch = tiny_model(), batch_of("taught", folder, "none")
    student = np.asarray(jax.nn.log_softmax(forward(model, batch)["token"]))
    teacher = np.asarray(jax.nn.log_softmax(batch["teacher_logits"]))
    gaps = teacher - np.take_along_axis(student, batch["teacher_ids"], -1)
    expected = ((np.exp(teacher) * gaps).sum(-1) * batch["loss_weights"]).sum()
    assert_close(gradients(model, batch)[1]["token"].loss, expected)


def test_changing_an_image_moves_the_logits_of_its_own_segment_only(folder):
    model, batch = tiny_model(FURTHER_TASKS["pictures"]), batch_of("pictures", folder, "best_fit")
    row = batch["image_mask"].sum(axis=1).argmax()
    images, first = batch["images"].copy(), np.argmax(batch["image_indices"][row] == 3)
    images[row, 1] = 255 - images[row, 1]
    moved = np.any(
        forward(model, batch)["token"] != forward(model, batch | {"images": images})["token"], axis=-1
    )
    expected = np.zeros_like(moved)
    expected[row, first:] = batch["segment_ids"][row, first:] == batch["segment_ids"][row, first]
    assert batch["segment_ids"][row].max() > 1
    np.testing.assert_array_equal(moved, expected)


@pytest.mark.parametrize("recipe", ["dpo", "distill", "vision_language", "native_vision"])
def test_the_loss_of_a_recipe_falls_across_a_resume(checkout, tmp_path, recipe):
    flags = {"config": f"configs/{recipe}.yaml", "checkpoint_dir": str(tmp_path / "saved")}
    for steps in (3, 20):
        with trainer_flags(steps=steps, metrics_file=str(tmp_path / "metrics.jsonl"), **flags):
            train.main(["train.py"])
    losses = [entry["loss"] for entry in read_metrics(tmp_path / "metrics.jsonl").values()]
    assert len(losses) == 20 and np.mean(losses[-3:]) < 0.75 * losses[0]
