import dataclasses
import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import yaml

from jax_pretrain_data import ext
from tests.support import write_corpus


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mishap(ext.RecordTransform):
    """At the text "mishap", its process dies if `folder` has a file `die`, and waits while it has `wait`."""

    folder: str

    def apply(self, record, rng):
        folder = Path(self.folder)
        if record["text"] == "mishap":
            if (folder / "die").exists():
                (folder / "die").rename(folder / "died")
                os.kill(os.getpid(), signal.SIGKILL)
            while (folder / "wait").exists():
                (folder / "waiting").touch()
                time.sleep(0.05)
        return record


def write_run(folder, **keys):
    """A config with every kind of task: files to tokenise, an index, a plan. Returns its flag."""
    rng = np.random.default_rng(0)
    for name in ("web", "risky"):
        (folder / name).mkdir()
        for number in range(6):
            texts = [rng.bytes(rng.integers(1, 40)).hex() for _ in range(50)] + ["mishap"] * (number == 3)
            (folder / name / f"{number}.jsonl").write_text(
                "".join(json.dumps({"text": one}) + "\n" for one in texts)
            )
    mishap = {"kind": "tests.prepare.support.Mishap", "folder": str(folder)}
    config = {
        "sources": {
            "web": {"format": "json", "path": f"{folder}/web"},
            "risky": {"format": "json", "path": f"{folder}/risky", "preprocess": [mishap]},
            "ids": {"format": "megatron", "path": write_corpus(folder / "ids", [[1, 2, 3]] * 9000)},
        },
        "tokenizer": {"path": "bytes"},
        "packing": {"method": "best_fit", "length": 32, "overlong": "split"},
        "batch_size": 4,
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config | keys))
    return f"--config={folder}/run.yaml"


def entries_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name[0] != "."
    }


def comparable(entries):
    """Cache entries, without the content of manifests: those also note when the others were written."""
    return {name: None if "/manifest/" in name else content for name, content in entries.items()}
