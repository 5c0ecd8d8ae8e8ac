import os
import time

from jax_pretrain_data._src.storage import writing
from tests.storage.support import noise


def test_only_abandoned_partial_files_are_swept(tmp_path):
    def partial(name, machine, age=0):
        path = tmp_path / f".{name}.{'0' * 32}.{machine}.partial"
        path.write_bytes(b"half")
        os.utime(path, (0, time.time() - age))
        return path

    with writing.write_atomically(str(tmp_path / "live")) as live:
        live.write(noise(100_000))
        gone = [partial("killed", writing._machine()), partial("old", "elsewhere", age=10**6)]
        kept = partial("busy", "elsewhere")
        writing.sweep(str(tmp_path))
    assert not any(path.exists() for path in gone)
    assert set(tmp_path.iterdir()) == {kept, tmp_path / "live"}
