"""For check_maxtext.py: `python -m jax_pretrain_data.maxtext` as several processes, in a network namespace.

Give the process count, then that command's arguments.
"""

import json
import multiprocessing
import multiprocessing.connection
import runpy
import subprocess
import sys
from typing import Any

_COORDINATOR = "127.0.0.1:9876"  # Nothing else runs in the namespace, so the port is free.


def _train(count: int, index: int, arguments: list[str]) -> None:
    import jax  # Only the children need these.
    from maxtext.common.metric_logger import MetricLogger

    if count > 1:
        jax.distributed.initialize(
            _COORDINATOR,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=_COORDINATOR,
        )
    # MaxText's own writer empties the file at each evaluation, and runs on every process.
    MetricLogger.write_metrics_locally = _append_metrics if index == 0 else lambda *_: None
    sys.argv[1:] = arguments
    runpy.run_module("jax_pretrain_data.maxtext", run_name="__main__")


def _append_metrics(logger: Any, metrics: dict[str, Any], step: int) -> None:
    with open(logger.config.metrics_file, "a") as file:
        print(json.dumps({"step": step, **metrics["scalar"]}, default=float), file=file)


def main(count: int, arguments: list[str]) -> int:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=_train, args=(count, index, arguments)) for index in range(count)]
    for process in processes:
        process.start()
    while not any(process.exitcode for process in processes):
        if not (running := [process.sentinel for process in processes if process.is_alive()]):
            break
        multiprocessing.connection.wait(running)
    for process in processes:  # After a failure, the others would wait for it.
        process.kill()
        process.join()
    return int(any(process.exitcode for process in processes))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
