"""The sections of `scripts/benchmark.py`, their peers, and what they share.

A section is a module that is listed below. Its docstring is its method on the benchmark page. It defines

    tasks(data: Path, size: Size) -> list[Task]        rates, which are compared with peers or with a commit
    figures(data: Path, size: Size) -> Iterator[Figure]     everything else: starts, memory, fill

It uses only the package's public names, so that it also runs on other commits. A module named `*_peer` or
`*_peers` may run in a venv of `venvs.PEERS`, and so does not import the package.
"""

SECTIONS = (
    "disk",
    "pod",
    "gpt",
    "scale",
    "balance",
    "selecting",
    "shuffling",
    "megatron",
    "sft",
    "objectives",
    "carrying",
    "prepare",
    "proxy",
    "chat",
    "bert",
    "image",
    "patches",
    "cores",
    "formats",
    "remote",
    "accelerator",
)
