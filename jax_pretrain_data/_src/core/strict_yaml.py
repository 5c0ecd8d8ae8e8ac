"""PyYAML's safe loader, without YAML's traps.

A repeated key and an octal `010` are errors, keys are strings, `1e6` is a number, and aliases cannot make
a small text stand for a vast one.
"""

import functools
import re
from typing import Any

import yaml

from jax_pretrain_data._src.core.errors import ConfigError, quoted

MAX_CHARACTERS = 16 << 20
_MAX_ALIASED_VALUES = 1_000_000
_MAX_DEPTH = 100
_LONGEST_NUMBER = 1000  # Converting one takes quadratic time.
_TAG = "tag:yaml.org,2002:"
_TOO_DEEP = f"it nests deeper than the limit of {_MAX_DEPTH} levels"
# After these errors of libyaml, PyYAML's own parser tries. It reads `{path:[a]}` and JSON's spelling of an
# emoji, and it names an anchor that is missing or repeated.
_RETRIED = (
    "found unexpected ':'",
    "found invalid Unicode character escape code",
    "found undefined alias",
    "second occurrence",
)


def parse_yaml(text: str) -> Any:
    """The value of one YAML document. Any fault in it is a `ConfigError`.

    >>> parse_yaml("{no: 1e3, 2024: [&a yes, *a]}")
    {'no': 1000, '2024': [True, True]}
    """
    try:
        return _load(text)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        # Without the library's excerpt of the line, which could hold a secret.
        last = len(f"{text}.".splitlines())  # libyaml counts one more if the text ends within a line.
        line = f"line {min(error.problem_mark.line + 1, last)}: " if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hint = " Indent with spaces, not tabs." if "\t" in text else ""
        hint += " Replace its no-break spaces with plain ones." if "\xa0" in text else ""
        raise ConfigError(f"{line}this is not valid YAML ({problem}).{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # PyYAML does not wrap a bad escape.
        raise ConfigError(f"this is not valid YAML ({type(error).__name__}).") from None


def _load(text: str) -> Any:
    """Uses libyaml, which is ten times as fast, except where PyYAML's own parser reads a text otherwise."""
    if yaml.__with_libyaml__ and "\t" not in text and "\ufeff" not in text:
        try:
            return yaml.load(text, _LibyamlLoader)
        except yaml.MarkedYAMLError as error:
            if error.problem not in _RETRIED:
                raise
    return yaml.load(text, _Loader)


class _Loader(yaml.SafeLoader):
    """A safe loader that writes each alias out, and counts what that makes."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        # A large config repeats a few values.
        self.resolve = functools.cache(self.resolve)  # type: ignore[method-assign, assignment]
        self._scalars: dict[tuple[str, str], Any] = {}
        self._seen: set[yaml.Node] = set()
        self._depth = self._aliased_values = self._characters = 0

    # The parser calls these two around each node. Without a limit, libyaml would overflow the stack.

    def descend_resolver(self, parent: yaml.Node | None, index: Any) -> None:
        if parent and self._depth > _MAX_DEPTH:
            raise _invalid(parent, _TOO_DEEP)
        self._depth += 1

    def ascend_resolver(self) -> None:
        self._depth -= 1

    def construct_document(self, node: yaml.Node) -> Any:
        return self._value(node, parents=())

    def _value(self, node: yaml.Node, parents: tuple[yaml.Node, ...]) -> Any:
        self._count(node)
        if isinstance(node, yaml.ScalarNode):
            if (spelling := (node.tag, node.value)) not in self._scalars:
                self._scalars[spelling] = self._scalar(node)
            return self._scalars[spelling]
        if node in parents:
            raise _refusal(self._latest, "an alias is inside the value it names. Remove it.")
        if len(parents) >= _MAX_DEPTH:
            raise _invalid(self._latest, _TOO_DEEP)
        parents += (node,)
        if isinstance(node, yaml.SequenceNode) and node.tag == _TAG + "seq":
            return [self._value(item, parents) for item in node.value]
        if isinstance(node, yaml.MappingNode) and node.tag == _TAG + "map":
            return self._mapping(node, parents)
        raise _invalid(node, f"a list or mapping cannot have the tag {quoted(node.tag)}")

    def _count(self, node: yaml.Node) -> None:
        if isinstance(node.value, str):
            self._characters += len(node.value)
        if node not in self._seen:
            self._seen.add(node)
            self._latest = node  # An alias has no node of its own, so its errors give this one's line.
            return
        self._aliased_values += 1
        if self._aliased_values > _MAX_ALIASED_VALUES or self._characters > MAX_CHARACTERS:
            raise _refusal(
                self._latest,
                f"its aliases stand for more than {_MAX_ALIASED_VALUES:,} values, or make it longer than "
                f"{MAX_CHARACTERS:,} characters, which is the limit of a config. Use fewer.",
            )

    def _mapping(self, node: yaml.MappingNode, parents: tuple[yaml.Node, ...]) -> dict[str, Any]:
        """Applies `<<` itself, since PyYAML's `flatten_mapping` would expand aliases uncounted."""
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        keys: dict[str, yaml.Node] = {}
        for key, value_node in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _invalid(key, "a list or mapping stands as a key")
            if key.value in keys:
                first = keys[key.value].start_mark.line + 1
                raise _refusal(key, f"duplicate key {quoted(key.value)}, first on line {first}. Keep one.")
            keys[key.value] = key
            self._count(key)
            value = self._value(value_node, parents)
            if key.tag != _TAG + "merge":
                own[key.value] = value
                continue
            for mapping in reversed(value) if isinstance(value, list) else [value]:  # The first one wins.
                if not isinstance(mapping, dict):
                    raise _invalid(key, "`<<` takes a mapping, or a list of them")
                merged |= mapping
        return merged | own

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        kind = node.tag.rpartition(":")[2].removeprefix("!")
        if kind == "int" and re.fullmatch("[-+]?0_*[0-9][0-9_]*", node.value):
            raise _refusal(
                node,
                "YAML reads a number with a leading zero as octal. "
                "Remove the zero, or put the value in quotes if it is text.",
            )
        try:
            if kind in ("int", "float") and len(node.value) > _LONGEST_NUMBER:
                raise OverflowError
            return super().construct_document(node)
        except yaml.MarkedYAMLError:
            raise
        except Exception:  # PyYAML converts values unchecked, so each type fails in its own way.
            raise _refusal(
                node, f"this value is not a valid {kind}. Correct it, or put it in quotes if it is text."
            ) from None

    def construct_exponent(self, node: yaml.ScalarNode) -> float:
        value = float(node.value)
        return int(value) if value.is_integer() else value


_Loader.add_implicit_resolver(
    "!exponent", re.compile(r"^[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "-+0123456789"
)
_Loader.add_constructor("!exponent", _Loader.construct_exponent)


if yaml.__with_libyaml__:

    class _LibyamlLoader(yaml.CSafeLoader, _Loader):
        """libyaml parses the text, and `_Loader` does the rest."""

        def __init__(self, text: str) -> None:
            yaml.CSafeLoader.__init__(self, text)
            _Loader.__init__(self, "")


def _refusal(node: yaml.Node, message: str) -> ConfigError:
    return ConfigError(f"line {node.start_mark.line + 1}: {message}")


def _invalid(node: yaml.Node, problem: str) -> ConfigError:
    return _refusal(node, f"this is not valid YAML ({problem}).")
