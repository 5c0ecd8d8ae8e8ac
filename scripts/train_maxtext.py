"""Trains unmodified MaxText on one of our configs:

    python scripts/train_maxtext.py --config=configs/gpt.yaml [model.yml] run_name=first steps=100 ...

Arguments without dashes are MaxText's own. docs/migrate/maxtext.md explains the rest.
"""

import functools
from typing import Any

from absl import app, flags
from jax.sharding import Mesh

import jax_pretrain_data as jpd
from for_maxtext import hooks, loaders
from for_maxtext.feeds import EvaluationFeed, TrainingFeed
from training.exits import exit_on_error

FLAGS = flags.FLAGS

flags.DEFINE_string("config", None, "The loader's YAML file.")
flags.DEFINE_multi_string("set", [], "Overrides a key of --config: dotted.key=value. Repeat it for more.")
flags.DEFINE_string("eval_config", None, "A finite loader to evaluate on, in place of the `holdout`.")
flags.DEFINE_multi_string("eval_set", [], "Overrides a key of the evaluation's loader.")


def open_feeds(maxtext: hooks.MaxText, config: Any, mesh: Mesh) -> tuple[TrainingFeed, EvaluationFeed | None]:
    evaluates = bool(FLAGS.eval_config) or config.eval_interval > 0
    loaders.check_settings(config, evaluates=evaluates)
    sharding = functools.partial(maxtext.sharding.get_input_data_sharding, config, mesh)
    training = TrainingFeed(loaders.for_training(FLAGS.config, FLAGS.set, config, sharding()))
    if not evaluates:
        return training, None
    eval_sharding = sharding(rules=config.logical_axis_rules_for_eval)
    if FLAGS.eval_config:
        loader = loaders.for_evaluation(FLAGS.eval_config, FLAGS.eval_set, config, eval_sharding)
    else:
        loader = loaders.for_validation(FLAGS.config, FLAGS.set, FLAGS.eval_set, config, eval_sharding)
    return training, EvaluationFeed(loader)


def train(argv: list[str]) -> None:
    # MaxText saves a position only for the type grain, which it refuses without files. It never opens these.
    ours = {"dataset_type": "grain", "grain_train_files": "unused", "grain_eval_files": "unused"}
    for argument in argv[1:]:
        if (key := argument.partition("=")[0]) in ours:
            raise jpd.ConfigError(f"{key}: the data comes from --config and --eval_config. Remove it.")
    maxtext = hooks.find()
    hooks.attach(maxtext, functools.partial(open_feeds, maxtext))
    maxtext.train.main([*argv, *(f"{key}={value}" for key, value in ours.items())])


def main(argv: list[str]) -> None:
    if not FLAGS.config:
        raise app.UsageError("Name a config with --config.")
    with exit_on_error(hooks.UnfitMaxText):
        train(argv)


if __name__ == "__main__":
    app.run(main)
