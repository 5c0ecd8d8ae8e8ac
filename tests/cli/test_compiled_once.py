"""A newcomer's first commands compile each kernel for one signature, and no later process does so again."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

CONFIG = """
batch_size: 8
steps: 60
sources:
  wiki: {format: json, path: wiki.jsonl}
  books: {format: json, path: books.jsonl}
weights: {wiki: 3, books: 1}
tokenizer: bytes
packing: {method: concat, length: 96}
transforms: [next_token]
"""


def first_steps(cache):
    import jax

    import jax_pretrain_data as jpd
    from jax_pretrain_data._src.cli.main import main

    os.environ["JPD_CACHE_DIR"] = cache
    for command in ("inspect", "show", "prepare"):
        with contextlib.redirect_stdout(io.StringIO()):
            assert main([command, "run.yaml"]) == 0
    sharding = jax.NamedSharding(
        jax.sharding.Mesh(jax.devices()[:1], ("data",)), jax.sharding.PartitionSpec("data")
    )
    for keys in ({}, {"sharding": sharding}, {"overrides": ["holdout=0.1"]}):
        with contextlib.closing(iter(jpd.Loader.from_config("run.yaml", **keys))) as batches:
            next(batches)
            batches.get_state()


def kernels_of_a_second_process():
    """For each kernel that was used, the signatures that were loaded and those that were compiled."""
    from numba.extending import is_jitted

    import jax_pretrain_data._src.loader.dataset  # noqa: F401  Both processes share the slow imports.

    if not os.fork():
        first_steps("first")
        os._exit(0)
    assert os.wait()[1] == 0
    first_steps("second")
    return {
        f"{value.__module__}.{value.__name__}": [list(map(str, counts)) for counts in value.stats[1:]]
        for name, module in list(sys.modules.items())
        if name.startswith("jax_pretrain_data.")
        for value in vars(module).values()
        if is_jitted(value) and value.signatures
    }


def test_first_steps_compile_each_kernel_once(tmp_path):
    (tmp_path / "run.yaml").write_text(CONFIG)
    for name in ("wiki", "books"):
        lines = (json.dumps({"text": f"{name} {number} " * (number % 9 + 1)}) for number in range(200))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, __file__], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    kernels = json.loads(done.stdout)
    assert len(kernels) > 10
    assert {name: uses for name, uses in kernels.items() if list(map(len, uses)) != [1, 0]} == {}


if __name__ == "__main__":
    print(json.dumps(kernels_of_a_second_process()))
