"""`prepare` on a real Ray cluster of two nodes, with the cache in a bucket."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from jax_pretrain_data._src.cli.main import main
from tests.prepare.support import comparable, entries_in, write_run
from tests.storage.support import filesystem
from tests.support import ROOT

ADDRESS = "127.0.0.1:6390"
HEAD = ["--head", "--port=6390", "--include-dashboard=false", "--disable-usage-stats"]
PREPARE = [sys.executable, "-m", "jax_pretrain_data", "prepare"]
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
}
# The head's proxy forks a server for each client. The next one dies as it starts if there is a file `crash`.
SITECUSTOMIZE = """
import os, pathlib, signal, sys

def crash():
    flag = pathlib.Path(__file__).with_name("crash")
    if flag.exists():
        flag.unlink()
        os.kill(os.getpid(), signal.SIGKILL)

if "--mode=proxy" in sys.orig_argv:
    os.register_at_fork(after_in_child=crash)
"""


def start_node(*flags, **environment):
    """Its processes end with the test's namespace."""
    start = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=1", "--object-store-memory=80000000"]
    environment = os.environ | ENVIRONMENT | environment
    subprocess.run([*start, *flags], env=environment, check=True, stdout=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def cluster(only_loopback):
    """The folder of its sockets, whose paths must be short."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "sitecustomize.py").write_text(SITECUSTOMIZE)
        flags = [f"--temp-dir={folder}", "--ray-client-server-port=10001"]
        # gRPC's fork handlers would crash or hang a few more of those servers, at random.
        start_node(*HEAD, *flags, PYTHONPATH=f"{ROOT}:{folder}", GRPC_ENABLE_FORK_SUPPORT="0")
        start_node(f"--address={ADDRESS}")
        yield folder


def prepare(*flags, hiding=None, **environment):
    """The finished command. `hiding` a cluster's sockets from it puts it as if on another machine."""
    outside = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hiding]
    command = [*(outside if hiding else []), *PREPARE, *flags]
    return subprocess.run(command, env=os.environ | ENVIRONMENT | environment, capture_output=True, text=True)


def test_entries_equal_a_local_runs_though_a_worker_and_the_driver_are_killed(cluster, s3, tmp_path):
    config = write_run(tmp_path, storage=s3.storage())
    assert main(["prepare", config, "--workers=1", f"--set=cache_dir={tmp_path}/alone"]) == 0
    flags = [config, f"--ray={ADDRESS}", f"--set=cache_dir={s3.url}/cache"]
    for name in ("die", "wait"):
        (tmp_path / name).touch()
    with subprocess.Popen([*PREPARE, *flags], env=os.environ | ENVIRONMENT) as driver:
        while not (tmp_path / "waiting").exists():  # That is the second attempt at the task.
            assert driver.poll() is None
            time.sleep(0.05)
        driver.kill()
    assert (tmp_path / "died").exists()
    (tmp_path / "wait").unlink()
    prepare(*flags).check_returncode()
    stored = filesystem(s3.storage()).under(f"{s3.url}/cache")
    found = {file.path.removeprefix(f"{s3.url}/cache/"): file.read(0, file.size) for file in stored}
    assert comparable(found) == comparable(entries_in(tmp_path / "alone"))

    (tmp_path / "web/9.jsonl").write_text('{"text": "a"}\noops')
    failed = prepare(*flags)
    assert failed.returncode == 1 and f"DataError: {tmp_path}/web/9.jsonl line 2: it is not" in failed.stderr


def test_another_machine_is_told_to_use_the_client_which_works_though_its_server_crashes(cluster, tmp_path):
    config = write_run(tmp_path)
    refused = prepare(config, f"--ray={ADDRESS}", hiding=cluster)
    assert refused.returncode == 1 and "--ray=ray://HEAD:10001" in refused.stderr, refused.stderr
    assert main(["prepare", config, "--workers=1", f"--set=cache_dir={tmp_path}/alone"]) == 0
    (tmp_path / "die").touch()
    Path(cluster, "crash").touch()
    done = prepare(config, "--ray=ray://127.0.0.1:10001", f"--set=cache_dir={tmp_path}/ray", hiding=cluster)
    assert done.returncode == 0 and done.stderr.count("which starts again") == 1, done.stderr
    assert "Connecting again" in done.stderr
    assert comparable(entries_in(tmp_path / "ray")) == comparable(entries_in(tmp_path / "alone"))
