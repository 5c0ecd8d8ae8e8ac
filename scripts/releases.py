"""Earlier versions of the package, taken from the repository's history."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LAST_RELEASE = "44d738f"  # 0.2.0


def unpack(commit: str, folder: Path) -> Path:
    """Writes the package as it was at `commit` below `folder`. Returns what to put on `PYTHONPATH`.

    A copy that is already there is kept, with the kernels that it has compiled.
    """
    full_name = _git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
    target = folder / full_name
    if not target.exists():
        partial = folder / f"{full_name}.partial"
        partial.mkdir(parents=True, exist_ok=True)
        archive = _git("archive", full_name, "jax_pretrain_data")
        subprocess.run(["tar", "--extract", "--directory", partial], input=archive, check=True)
        partial.rename(target)
    return target


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", "-C", ROOT, *arguments], stdout=subprocess.PIPE, check=True).stdout
