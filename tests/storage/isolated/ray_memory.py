"""`prepare` on a real Ray cluster that is short of memory."""

import tempfile

from tests.prepare.support import write_run
from tests.storage.isolated.ray_cluster import ADDRESS, HEAD, prepare, start_node


def test_a_task_that_runs_out_of_memory_is_given_up(only_loopback, tmp_path):
    (tmp_path / "a.txt").write_text("a\n" * 100)
    config = write_run(tmp_path, sources={"a": {"format": "text", "path": f"{tmp_path}/a.txt"}})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Ray then finds this node short of memory at all times, and kills whichever worker has a task.
        start_node(*HEAD, f"--temp-dir={folder}", RAY_memory_usage_threshold="0.001")
        failed = prepare(config, f"--ray={ADDRESS}")
    assert failed.returncode == 1 and "4 workers died in one task of source 'a'" in failed.stderr, (
        failed.stderr
    )
