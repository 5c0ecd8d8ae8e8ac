"""The cache of compiled kernels, in real processes on a copy of the package."""

import gc
import json
import os
import resource
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = "jax_pretrain_data._src"

# A kernel that calls another file's kernel, which imports a constant.
OUTER = f"""
from {PACKAGE}.packing import (
    writer_kernels,
)
from {PACKAGE}.core.compiling import kernel
from {PACKAGE}.core.inner import shifted


@kernel
def outer(values):
    return shifted(values[0]), writer_kernels._as_target(7, -1)[0]


@kernel
def first(pair):
    return pair.first
"""
INNER = """
from .spec import IGNORE
from .compiling import kernel


@kernel
def shifted(value):
    return value + IGNORE
"""


class Installation:
    """Each run is a fork of a process that has imported Numba, but nothing of the copy."""

    def __init__(self, folder):
        self.folder, self.source = folder, folder / "jax_pretrain_data" / "_src"
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "jax_pretrain_data", self.source.parent, ignore=ignored)
        (self.source.parent / "__init__.py").write_text("")  # It would import JAX.
        (self.source / "text/outer.py").write_text(OUTER)
        (self.source / "core/inner.py").write_text(INNER)

    def edit(self, name, old, new):
        text = (self.source / name).read_text()
        assert old in text
        (self.source / name).write_text(text.replace(old, new))

    def start(self, dtype="int64", after_import=lambda module: None):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writer, json.dumps(self._call(dtype, after_import)).encode())
            except BaseException:
                os.write(writer, json.dumps(traceback.format_exc()).encode())
            os._exit(0)
        os.close(writer)

        def result():
            os.waitpid(child, 0)
            return json.loads(os.read(reader, 1 << 16))

        return result

    def run(self, **keys):
        return self.start(**keys)()

    def _call(self, dtype, after_import):
        import numpy as np

        sys.path.insert(0, str(self.folder))
        os.environ["XDG_CACHE_HOME"] = str(self.folder / "home")
        from jax_pretrain_data._src.text import outer

        if (answer := after_import(outer)) is not None:
            return answer
        values = outer.outer(np.array([101], dtype))
        return [*values, "loaded" if outer.outer.stats.cache_hits else "compiled"]

    def kept(self):
        return list(self.folder.rglob("*.kernel"))


def upgrades(copy):
    results = {"first": copy.run(), "again": copy.run()}
    copy.edit("loader/config.py", "import os", "import  os")
    results["unrelated"] = copy.run()
    copy.edit("packing/writer_kernels.py", "label = token if", "label = token + 1 if")
    results["callee"] = copy.run()
    copy.edit("core/spec.py", "IGNORE = -100", "IGNORE = -101")
    results["constant"] = copy.run()
    upgrade = lambda module: copy.edit("core/spec.py", "IGNORE = -101", "IGNORE = -102")  # noqa: E731
    results["under a running process"] = copy.run(dtype="int32", after_import=upgrade)
    results["after that"] = copy.run(dtype="int32")
    return results


def reordered_fields(copy):
    def call(names):
        import collections

        pair = collections.namedtuple("Pair", names)(first=1, second=2)
        return copy.run(after_import=lambda module: module.first(pair))

    return [call("first second"), call("second first")]


def bounds_checks(copy):
    def read_past_the_end(module):
        import numba
        import numpy as np

        os.environ["NUMBA_BOUNDSCHECK"] = "1"
        numba.config.reload_config()
        return module.outer(np.array([101])[:0])

    return [copy.run(), copy.run(after_import=read_past_the_end)]


def race(copy):
    dtypes = ["int16", "int32", "int32", "float32"]
    gate, opener = os.pipe()

    def save_together(module):
        save = module.outer._cache.save_overload
        module.outer._cache.save_overload = lambda *code: (
            os.write(arrived, b"."),
            os.read(gate, 1),
            save(*code),
        )

    arrivals, arrived = os.pipe()
    racers = [copy.start(dtype, save_together) for dtype in dtypes]
    for _ in dtypes:
        os.read(arrivals, 1)
    os.write(opener, bytes(len(dtypes)))
    return [[result() for result in racers], [copy.run(dtype=dtype) for dtype in sorted(set(dtypes))]]


def quota(copy):
    def limit(module):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    results = [copy.run(after_import=limit), copy.run(), copy.run()]
    for path in copy.kept():
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    return [*results, copy.run(), copy.run()]


def other_numba(copy):
    from numba.core.compiler import CompileResult

    def without(method):
        return copy.run(after_import=lambda module: delattr(CompileResult, method))

    return [without("_reduce"), copy.run(), without("_rebuild")]


def read_only(copy):
    def lose_privileges(module):
        if os.geteuid() == 0:  # Permissions do not bind root.
            os.seteuid(65534)

    copy.run()
    for folder in [copy.folder, *copy.folder.rglob("*/")]:
        folder.chmod(0o555)
    results = [copy.run(dtype=dtype, after_import=lose_privileges) for dtype in ("int64", "int32", "int32")]
    copy.folder.chmod(0o777)  # Now the user's own cache can be made.
    return results + [copy.run(dtype="int32", after_import=lose_privileges) for _ in range(2)]


def main():
    import tempfile

    import numba

    os.umask(0o022)
    sys.dont_write_bytecode = True  # Python's own cache misses an edit within the same second.
    numba.njit(lambda value: value)(1)  # Numba imports much on first use.
    gc.freeze()
    results = {}
    for scenario in (upgrades, reordered_fields, bounds_checks, race, quota, other_numba, read_only):
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)
            results[scenario.__name__] = scenario(Installation(Path(folder)))
    print(json.dumps(results))


pytestmark = pytest.mark.xdist_group("machine_code")


@pytest.fixture(scope="module")
def results():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def test_a_change_to_any_source_of_a_kernel_compiles_it_again(results):
    assert results["upgrades"] == {
        "first": [1, 7, "compiled"],
        "again": [1, 7, "loaded"],
        "unrelated": [1, 7, "loaded"],
        "callee": [1, 8, "compiled"],
        "constant": [0, 8, "compiled"],
        "under a running process": [0, 8, "compiled"],
        "after that": [-1, 8, "compiled"],
    }


def test_so_does_a_change_to_the_fields_of_an_argument(results):
    assert results["reordered_fields"] == [1, 1]


def test_code_that_was_saved_without_bounds_checks_is_not_loaded_with_them(results):
    unchecked, checked = results["bounds_checks"]
    assert unchecked == [1, 7, "compiled"] and "IndexError: index is out of bounds" in checked


def test_processes_save_different_signatures_at_once(results):
    assert results["race"] == [[[1, 7, "compiled"]] * 4, [[1, 7, "loaded"]] * 3]


def test_a_quota_or_damage_only_costs_a_compilation(results):
    assert results["quota"] == [
        [1, 7, how] for how in ("compiled", "compiled", "loaded", "compiled", "loaded")
    ]


def test_so_does_a_numba_without_the_private_methods(results):
    assert results["other_numba"] == [[1, 7, "compiled"]] * 3


def test_a_read_only_installation_uses_what_was_baked_into_it(results):
    expected = ("loaded", "compiled", "compiled", "compiled", "loaded")
    assert results["read_only"] == [[1, 7, how] for how in expected]


if __name__ == "__main__":
    main()
