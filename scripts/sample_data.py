"""Writes small data for the recipes in configs/: python scripts/sample_data.py text [chat ...] or all."""

import importlib
from pathlib import Path

from absl import app, flags, logging

SAMPLES = (
    "text",
    "corpus",
    "tokens",
    "chat",
    "pairs",
    "teacher",
    "vision",
    "bert",
    "megatron",
    "retro",
    "images",
    "shards",
)

_FOLDER = flags.DEFINE_string("folder", "data/sample", "Each sample goes in a folder of its name in here.")


def main(argv: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    names = SAMPLES if argv[1:] == ["all"] else argv[1:]
    if not names or set(names) - set(SAMPLES):
        raise app.UsageError(f"Name samples from {', '.join(SAMPLES)}, or all.")
    for name in names:
        folder = Path(_FOLDER.value) / name
        folder.mkdir(parents=True, exist_ok=True)
        importlib.import_module(f"samples.{name}").write(folder)
        print(f"Wrote {folder}")


if __name__ == "__main__":
    app.run(main)
