"""Makes the source or transform that a config names with `format:` or `kind:`.

A plain name is one of our classes in snake case. A name with a dot is the import path of a user's class.
"""

import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from jax_pretrain_data._src.core.errors import ConfigError, prefixed, quoted, suggest
from jax_pretrain_data._src.core.options import Options


def classes(package: ModuleType) -> dict[str, type[Options]]:
    """Our formats or transforms by their names in YAML."""
    return {re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): getattr(package, name) for name in package.__all__}


def stored_name(value: Any) -> str:
    """The name that salts and states hold: the class's own, unless it has or inherits a `stored_name`."""
    return getattr(value, "stored_name", None) or type(value).__name__


def make_named(
    value: Any,
    key: str,
    selector: str,
    ours: ModuleType,
    bases: Mapping[str, type],
    by_extension: Callable[[str], str | None] = lambda extension: None,
) -> Any:
    """The object that a mapping stands for. Any other value is one already.

    Args:
        selector: The key of the mapping that names the class. The others are its fields.
        bases: What the class may be a subclass of, by the names that users know.
        by_extension: Our name for what reads such files, since people write `parquet` for `arrow`.
    """
    if not isinstance(value, Mapping):
        return value
    fields = dict(value)
    name = fields.pop(selector, None)
    with prefixed(f"{key}.{selector}: "):
        is_path = isinstance(name, str) and "." in name
        chosen = _imported(name, bases) if is_path else _one_of_ours(name, classes(ours), by_extension)
    with prefixed(f"{key}."):
        if issubclass(chosen, Options):
            return chosen._from_mapping(fields)
        try:
            inspect.signature(chosen).bind(**fields)
        except TypeError as error:
            raise ConfigError(f"{selector}: the keys do not fit {name} ({error}). Correct them.") from None
        return chosen(**fields)


def _one_of_ours(name: Any, known: Mapping[str, type], by_extension: Callable[[str], str | None]) -> type:
    if not isinstance(name, str) or name not in known:
        problem = "this key is required" if name is None else f"{quoted(name)} is unknown"
        reader = isinstance(name, str) and by_extension(f".{name}")
        fix = f"Such files are read by `format: {reader}`." if reader else suggest(name or "", known)
        raise ConfigError(f"{problem}. {fix}")
    return known[name]


def _imported(path: str, bases: Mapping[str, type]) -> type:
    module_name, _, class_name = path.rpartition(".")
    # Importing a package's `__main__` runs its program.
    if not all(part.isidentifier() and part != "__main__" for part in path.split(".")):
        raise ConfigError(f"{quoted(path)} is not an import path such as my_lab.data.MyClass.")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # A module is a program, and can fail in any way.
        raise ConfigError(
            f"cannot import {module_name} ({type(error).__name__}: {error}). Check the spelling, and that it "
            "is installed or on PYTHONPATH."
        ) from error
    found = getattr(module, class_name, None)
    if found is None:
        names = [name for name, member in vars(module).items() if isinstance(member, type)]
        raise ConfigError(f"{module_name} has no {class_name}. {suggest(class_name, names)}")
    if not isinstance(found, type) or not issubclass(found, tuple(bases.values())):
        raise ConfigError(f"{path} must be a subclass of {' or '.join(bases)}, but is not.")
    if inspect.isabstract(found):
        raise ConfigError(f"{path} lacks the method {min(vars(found)['__abstractmethods__'])}. Define it.")
    return found


def code_of(cls: type) -> list[str]:
    """For a cache key: the source text of a class and its bases, but for ours and Grain's."""
    outside = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _VERSIONED_PACKAGES]
    return [_source_text(base) for base in outside]


_VERSIONED_PACKAGES = ("jax_pretrain_data", "grain", "abc", "builtins", "typing")


def _source_text(cls: type) -> str:
    try:
        return inspect.getsource(cls)
    except (OSError, TypeError):  # as in a notebook. Its compiled methods still show most edits.
        methods = [member.__code__ for member in vars(cls).values() if inspect.isfunction(member)]
        constants = [
            [value for value in code.co_consts if isinstance(value, str | bytes | int | float)]
            for code in methods
        ]
        return repr([[code.co_code, code.co_names] for code in methods] + constants)
