"""The peers' pinned versions, and a venv for each peer."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from releases import ROOT

_NUMPY, _TORCH, _H5PY = "numpy==2.4.6", "torch==2.13.0", "h5py==3.16.0"
_OLD_TOKENIZERS = "tokenizers==0.23.3"  # transformers refuses 1.0, and datatrove fails with it.
_MOSAIC_NEEDS = ("brotli", "catalogue", "psutil", "python-snappy", "xxhash", "zstd")
# What training imports of MaxText's `tpu` extra, which would also bring libtpu and NVIDIA's packages.
_MAXTEXT_NEEDS = (
    *("jax==0.12.0.1", "flax==0.12.12", "optax==0.2.9", "orbax-checkpoint==0.12.13", "grain==0.2.19"),
    *("aqtp==0.9.0", "drjax==0.2.1", "pathwaysutils==0.1.14", "qwix==0.1.10", "tokamax==0.0.18"),
    *("transformers==5.27.1", "datasets==5.2.0", "chex", "einshape", "jaxtyping", "jsonlines", "omegaconf"),
    *("ml-collections", "pillow", "psutil", "sentencepiece", "sympy", "tensorboardx", "tiktoken"),
)
_TUNIX_NEEDS = ("jax==0.10.2", "flax==0.12.8", "orbax-checkpoint==0.12.13", "datasets==5.2.0")

# For each venv, the arguments of its `pip install` commands.
PEERS = {
    "grain": [["grain==0.2.19", "jax==0.10.2", "pyarrow==27.0.0", _NUMPY]],
    "olmo": [["ai2-olmo-core==3.0.0", _TORCH, _NUMPY]],
    "megatron": [[_TORCH, _NUMPY, "packaging"], ["--no-deps", "megatron-core==0.16.1"]],
    "megatron-0.21": [[_TORCH, _NUMPY, "packaging"], ["--no-deps", "megatron-core==0.21.0"]],
    "levanter": [["marin-levanter==0.2.227.dev40316220070", "jax==0.11.2", "tensorstore==0.1.84", _NUMPY]],
    "litdata": [
        [_TORCH, _NUMPY, "boto3", "filelock", "lightning-utilities", "obstore", "requests", "tifffile"],
        ["--no-deps", "litdata==0.2.76"],  # It would bring torchvision.
    ],
    "trl": [["trl==1.20.0", "transformers==5.27.1", "datasets==5.2.0", _TORCH, _H5PY, _NUMPY]],
    "transformers": [["transformers==5.27.1", _OLD_TOKENIZERS, "jinja2==3.1.6", _NUMPY]],
    "processors": [["transformers==5.27.1", _OLD_TOKENIZERS, "pillow==13.0.0", _NUMPY]],
    "datatrove": [["datatrove==0.10.1", "orjson==3.13.0", _OLD_TOKENIZERS, _NUMPY]],
    "lightbinpack": [["lightbinpack==0.1.1", _NUMPY]],  # It is built from source, with g++ and OpenMP.
    "h5py": [[_H5PY, _TORCH, _NUMPY]],
    "opencv": [["opencv-python-headless==5.1.0.95", _NUMPY]],
    "torchvision": [
        ["torchvision==0.28.0", "pillow==13.0.0", "timm==1.0.32", _TORCH, _NUMPY],
        ["webdataset==1.0.2", "transformers==5.27.1", *_MOSAIC_NEEDS],
        ["--no-deps", "mosaicml-streaming==0.13.0"],  # It would bring every cloud's client, and an old NumPy.
    ],
    "newest": [[str(ROOT), "pytest", "hypothesis", "pillow"]],  # For scripts/check_attention.py.
    "maxtext": [["maxtext==0.2.7", *_MAXTEXT_NEEDS]],  # For scripts/check_maxtext.py.
    "tunix": [["google-tunix==0.1.7", *_TUNIX_NEEDS]],  # For scripts/check_tunix.py.
}
_NEED_PYTHON_3_12 = ("levanter", "maxtext", "megatron-0.21", "newest")
# Their cloud clients and trackers look for outside addresses. A new namespace has only loopback.
_LAUNCHERS = dict.fromkeys(
    ("levanter", "litdata", "maxtext", "tunix"), ("unshare", "--map-root-user", "--net")
)
_LAUNCHERS["maxtext"] += ("--pid", "--fork", "--mount-proc")  # It signals every orphan that it can see.
_OURS = ("jax", "grain", "numba", "numpy", "tokenizers")


def folder() -> Path:
    return Path(os.environ.get("JPD_PEERS") or ROOT / ".venv-peers").resolve()


def python(peer: str) -> Path:
    """The interpreter of a peer's venv, which is installed unless it already holds the pinned versions."""
    venv = folder() / peer
    installed, wanted = venv / "installed.json", json.dumps(PEERS[peer])
    if not installed.exists() or installed.read_text() != wanted:
        print(f"Installing {peer} into {venv}", flush=True)
        subprocess.run([_base_python(peer), "-m", "venv", venv], check=True)
        for arguments in PEERS[peer]:
            subprocess.run([venv / "bin/python", "-m", "pip", "install", "--quiet", *arguments], check=True)
        _let_torchvision_load(_packages(peer))
        installed.write_text(wanted)
    return venv / "bin/python"


def _packages(peer: str) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": folder() / peer}))


def _let_torchvision_load(packages: Path) -> None:
    """Gives torchvision placeholders for the CUDA libraries that a CPU build of torch lacks.

    PyPI's torchvision links to them, though its decoders for the CPU call nothing in them.
    """
    extensions = list(packages.glob("torchvision/*.so"))
    if not extensions or (packages / "torch/lib/libtorch_cuda.so").exists():
        return
    needed = subprocess.check_output(["nm", "--dynamic", "--undefined-only", "-j", *extensions], text=True)
    source = "".join(f"void *{name};" for name in set(re.findall(r"_ZNK?(?:3c10|2at)4cuda\w+", needed)))
    libraries = [str(packages / name) for name in ("libc10_cuda.so", "libtorch_cuda.so")]
    for library in libraries:
        compiler = ["gcc", "-shared", "-xc", "-", f"-Wl,-soname,{Path(library).name}", "-o", library]
        subprocess.run(compiler, input=source, text=True, check=True)
    (packages / "cuda_placeholders.pth").write_text(f"import ctypes; list(map(ctypes.CDLL, {libraries}))\n")


def install_our_wheel(peer: str) -> None:
    """Builds a wheel of the checkout as it is now, and installs that in a peer's venv."""
    pip = [python(peer), "-I", "-m", "pip", "--quiet"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        subprocess.run([*pip, "uninstall", "--yes", "jax-pretrain-data"], check=True)  # It has this version.
        subprocess.run([*pip, "install", wheel], check=True)


def _base_python(peer: str) -> str:
    if peer not in _NEED_PYTHON_3_12 or sys.version_info[:2] == (3, 12):
        return sys.executable
    if not shutil.which("python3.12"):
        raise SystemExit(f"The peer {peer} needs Python 3.12. Put python3.12 on the PATH.")
    return "python3.12"


def command(peer: str) -> list[str | Path]:
    """What starts Python in a peer's venv."""
    return [*_LAUNCHERS.get(peer, ()), python(peer)]


def with_tokenizers_of(peer: str, data: Path) -> Path:
    """A folder in `data` for `Rate.package`, from which our package runs on a peer's own `tokenizers`."""
    names = ("tokenizers", _OLD_TOKENIZERS.replace("==", "-") + ".dist-info")
    (links := data / f"tokenizers_of_{peer}").mkdir(exist_ok=True)
    for target in (ROOT / "jax_pretrain_data", *(_packages(peer) / name for name in names)):
        (links / target.name).unlink(missing_ok=True)
        (links / target.name).symlink_to(target)  # The peer may be installed later.
    return links


def versions(peer: str) -> dict[str, str]:
    """What a peer's venv really holds of the packages that are pinned for it."""
    pinned = [
        argument.partition("==")[0] for command in PEERS[peer] for argument in command if "==" in argument
    ]
    paths = [str(path) for path in (folder() / peer).glob("lib/*/site-packages")]
    return {name: next(importlib.metadata.distributions(name=name, path=paths)).version for name in pinned}


def our_versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in _OURS}
