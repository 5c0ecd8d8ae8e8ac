"""Kernels are functions that Numba compiles. This module marks them, and keeps their machine code on disk.

Kernels check no bounds, so their callers validate whatever comes from a file.

A fresh install compiles each kernel on the way to its first batch, and each NumPy function that one calls.
Array expressions and methods such as `min`, `sum` and `view` take several times as long as a plain loop.

Numba's own cache looks only at a kernel's file, though the kernels that it calls and the constants that it
imports are compiled into it. It also numbers a kernel's signatures in one index, which racing processes mix
up, and it does not read a folder that it cannot write.

Here each signature is one file, named by a hash of all that decides its code. It starts with a checksum,
so a file that is half written or damaged is merely missing, and writers need no lock.

It rests on Numba's private names, so any failure here is passed over, and costs only a compilation.
"""

import contextlib
import functools
import gc
import hashlib
import importlib.util
import inspect
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

import llvmlite
import numba
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

_CHECKSUM_BYTES = 16
# Imports within a function are left out, since a kernel sees only its module's globals.
_FROM_IMPORT = re.compile(r"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_PLAIN_IMPORT = re.compile(r"^import ([\w.]+)", re.MULTILINE)


def kernel(function: Function) -> Function:
    """Compiles without the GIL, so that threads replace worker processes, and keeps the machine code."""
    return _compile(function, nogil=True)


def brief_kernel(function: Function) -> Function:
    """Compiles a kernel that keeps the GIL, for work so short that winning the GIL back would take longer.

    NumPy releases the GIL for arrays of over 500 values, so on a hot path one line can be worth a kernel.
    """
    return _compile(function, nogil=False)


def inline_kernel(function: Function) -> Function:
    """Compiles a kernel as part of each caller, which is quicker if it is tiny or is called in one place."""
    return _compile(function, nogil=True, inline="always")


def _compile(function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(no_cfunc_wrapper=True, **options)(function)
    dispatcher.compile = functools.partial(_without_collecting, dispatcher.compile)
    if not function.__closure__:  # Otherwise source files do not decide all of its code.
        with contextlib.suppress(Exception):
            code, cache = _MachineCode(function), dispatcher._cache
            cache.load_overload, cache.save_overload = _forgiving(code.load), _forgiving(code.save)
    return cast(Function, dispatcher)


def _without_collecting(function: Callable[..., Any], *arguments: Any) -> Any:
    """Numba makes so many objects that Python would search all of JAX for garbage again and again."""
    if not gc.isenabled():
        return function(*arguments)
    gc.disable()
    try:
        return function(*arguments)
    finally:
        gc.enable()


def _forgiving(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keys: Any) -> Any:
        with contextlib.suppress(Exception):
            return function(*arguments, **keys)
        return None

    return call


class _MachineCode:
    """One kernel's compiled signatures."""

    def __init__(self, function: Callable[..., Any]) -> None:
        code = function.__code__
        self._name = f"{Path(code.co_filename).stem}.{code.co_name}"
        self._beside_source = Path(code.co_filename).with_name("__pycache__")
        # The sources are read now: by the first call, an upgrade may have replaced them.
        self._origin = (function.__module__, code.co_firstlineno, _hashes_of_sources(function.__module__))

    def load(self, sig: Any, target_context: Any) -> Any:
        from numba.core.compiler import CompileResult

        target_context.refresh()
        for path in self._paths(sig, target_context.codegen()):
            with contextlib.suppress(OSError):
                stored = path.read_bytes()
                checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
                if checksum == _hash(payload):
                    return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save(self, sig: Any, cres: Any) -> None:
        from numba.core import serialize

        if cres.library.has_dynamic_globals:  # The code holds addresses of this process.
            return
        payload = serialize.dumps(cres._reduce())
        for path in self._paths(sig, cres.codegen):
            with contextlib.suppress(OSError):  # If no folder takes it, the next process compiles again.
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(_hash(payload) + payload)
                return

    def _paths(self, signature: Any, codegen: Any) -> list[Path]:
        tools = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__)
        target = (codegen.magic_tuple(), numba.config.BOUNDSCHECK)
        key = _hash(repr((self._origin, _spelt_out(signature), tools, target)).encode())
        user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folders = [self._beside_source, Path(user_cache, "numba", "jax_pretrain_data")]
        if numba.config.CACHE_DIR:
            folders.insert(0, Path(numba.config.CACHE_DIR, "jax_pretrain_data"))
        return [folder / f"{self._name}.{key.hex()}.kernel" for folder in folders]


def _hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_CHECKSUM_BYTES).digest()


def _spelt_out(kind: Any) -> Any:
    """Numba's name for a type, with the module and fields of named tuples, which it leaves out."""
    if isinstance(kind, tuple | numba.types.BaseTuple):
        named = getattr(kind, "instance_class", None), getattr(kind, "fields", ())
        return str(kind), named, [_spelt_out(member) for member in kind]
    return str(kind)


class _Source(NamedTuple):
    spec: object  # Reloading a module replaces it.
    hash: bytes
    imports: list[str]  # of modules in the same package


_sources: dict[str, _Source] = {}


def _hashes_of_sources(module: str) -> list[tuple[str, bytes]]:
    """The hashes of a module and of all that it imports from its own package, directly or not."""
    hashes, waiting = {}, [module]
    while waiting:
        if (name := waiting.pop()) in hashes:
            continue
        if name not in _sources or _sources[name].spec is not sys.modules[name].__spec__:
            _sources[name] = _read_source(sys.modules[name])
        hashes[name] = _sources[name].hash
        waiting += _sources[name].imports
    return sorted(hashes.items())


def _read_source(module: ModuleType) -> _Source:
    text = Path(inspect.getfile(module)).read_text("utf-8")
    names = _PLAIN_IMPORT.findall(text)
    for origin, members in _FROM_IMPORT.findall(text):
        origin = importlib.util.resolve_name(origin, module.__package__)
        names += [origin, *(f"{origin}.{member}" for member in re.findall(r"\w+", members))]
    package = module.__name__.partition(".")[0]
    imports = [name for name in names if name.partition(".")[0] == package and name in sys.modules]
    return _Source(module.__spec__, _hash(text.encode()), imports)
