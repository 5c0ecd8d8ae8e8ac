"""Limits on a chat template's work. They count steps and characters, not time, so all hosts agree."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax_pretrain_data._src.errors import ConfigError, run_error

MAX_SOURCE = 1_000_000  # characters of a template
MAX_NESTING = 90  # levels of tags and operators in a template
MAX_BRACKETS = 30  # levels of brackets in it
MAX_LOOPS = 15  # levels of loops in it
MAX_DEPTH = 128  # levels of macro calls, and of the lists that it builds
MAX_NUMBER_BITS = 4096

# What any conversation is allowed. A larger one is allowed more: see `Budget`.
STEPS = 250_000
CHARACTERS = 4_000_000

CHARACTERS_A_STEP = 1024
_ITEMS_A_STEP = 16
_STEPS_A_MACRO = 8
_CONTAINERS: tuple[type[Any], ...] = (dict, list, tuple, range, type({}.items()), type({}.values()))

# These methods and filters make their subject as much larger as an argument says.
_STRETCHING = frozenset(
    {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "to_bytes", "translate"}
    | {"urlize", "wordwrap", "zfill"}
)
GROWING = _STRETCHING | {"format", "format_map", "join", "replace", "round", "tojson"}


def past_limit(what: str) -> ConfigError:
    return run_error(f"tokenizer.chat_template: {what}. Correct the template.")


def too_deep() -> ConfigError:
    return past_limit(f"it nests calls or lists deeper than the limit of {MAX_DEPTH} levels")


def size_of(value: Any, most: float = float("inf")) -> int:
    """About how many characters `value` has when it is written out. Counting stops soon after `most`."""
    size, level = 0, [value]
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str | bytes):
                size += len(item)
            elif isinstance(item, _CONTAINERS):
                size += 4 * len(item)
                below += item
                if isinstance(item, dict):
                    below += item.values()
            if size > most:
                return size
        if not below:
            return size
        level = below
    raise too_deep()


class Budget:
    """What one rendering may still do. A step costs about as much as a turn of a loop."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._steps = 0
        self._depth = 0

    @functools.cached_property
    def _input_size(self) -> int:
        """Measured only by the few renderings that need more than any is allowed."""
        return size_of(dict(self._variables))

    @functools.cached_property
    def _most_steps(self) -> int:
        # Real templates look through all messages for each one.
        return STEPS + 4 * self._input_size + 8 * len(self._variables["messages"]) ** 2

    @functools.cached_property
    def _most_characters(self) -> int:
        return CHARACTERS + 16 * self._input_size

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > STEPS and self._steps > self._most_steps:
            raise past_limit(f"it takes more than the limit of {self._most_steps:,} steps for a conversation")

    def each(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.spend(1)
            yield item

    def enter_call(self) -> None:
        self.spend(_STEPS_A_MACRO)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise too_deep()

    def leave_call(self) -> None:
        self._depth -= 1

    def check_size(self, size: int) -> None:
        if size > CHARACTERS and size > self._most_characters:
            raise past_limit(
                f"it builds a text or list past the limit of {self._most_characters:,} characters"
            )

    def check_bits(self, bits: int) -> None:
        if bits > MAX_NUMBER_BITS:
            raise past_limit(f"it builds a number past the limit of {MAX_NUMBER_BITS:,} bits")

    def made(self, value: Any) -> None:
        """Pays for the result of an operation."""
        if isinstance(value, str | bytes):
            self.check_size(len(value))
            self.spend(len(value) // CHARACTERS_A_STEP)
        elif isinstance(value, _CONTAINERS):
            self.check_size(len(value))
            self.spend(len(value) // _ITEMS_A_STEP)
        elif isinstance(value, int):
            self.check_bits(value.bit_length())

    def will_write(self, value: Any) -> int:
        """Pays before `value` becomes text, since a small list can hold the same large one many times."""
        size = size_of(value, CHARACTERS)
        if size > CHARACTERS:
            size = size_of(value, self._most_characters)
        self.check_size(size)
        self.spend(size // CHARACTERS_A_STEP)
        return size

    def will_operate(self, operator: str, left: Any, right: Any) -> None:
        if operator == "%" and isinstance(left, str):
            self.will_grow("format", left, right if isinstance(right, tuple) else [right])
        elif isinstance(left, int) and isinstance(right, int):
            if operator == "**":
                self.check_bits((left.bit_length() - 1) * right)
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sequence) and isinstance(times, int):
                    self.check_size(len(repeated) * times)

    def will_grow(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Checks a method or filter of `GROWING`, which could exhaust memory before it has a result."""
        size = self.will_write(subject)
        numbers = [abs(argument) for argument in arguments if isinstance(argument, int)]
        largest = max([0, *numbers, *map(self.will_write, arguments)])
        if name == "replace" and arguments:
            self.check_size(size + str(subject).count(str(arguments[0])) * largest)
        elif name == "join" and isinstance(subject, _CONTAINERS):
            self.check_size(size + len(subject) * largest)
        elif name in ("format", "format_map"):
            self.check_size(size + _formatted_size(str(subject), arguments, numbers))
        elif name == "round":
            self.check_bits(largest)
        elif name == "tojson":  # Each item has a line, and a line an indent.
            self.check_size(size // 4 * largest)
        else:
            self.check_size((size + 1) * largest)


def _formatted_size(form: str, arguments: Sequence[Any], numbers: Sequence[int]) -> int:
    """The most that the fields of `form` can come to, in either of Python's two styles."""
    layouts = " ".join(re.findall(r"%(?:\(\w*\))?[-+ #\d.]*|:[^{}]*\}", form))
    widths = [int(width) for width in re.findall(r"\d{1,18}", layouts)]
    if re.search(r"%\S{0,6}\*|:[^{}]*\{", form):  # An argument gives the width.
        widths += numbers
    fields = form.count("%") + form.count("{")
    return fields * max(map(size_of, arguments), default=0) + sum(widths)
