"""Compiles and runs a chat template: Jinja as transformers sets it up, in a sandbox with limits.

Jinja's sandbox keeps a template away from Python's internals, but lets it loop and allocate without end. So
each rendering has a budget. It counts steps and characters, not time, and a template gets no clock and no
random numbers, so that all hosts agree.
"""

import contextvars
import datetime
import functools
import json
import math
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, quoted, run_error
from jax_pretrain_data._src.text.controls import SECRET

# What `{% generation %}` and `{% endgeneration %}` render as.
GENERATION = f"<{SECRET}|>"
# Today's date would give hosts different tokens. Llama's templates fall back on this one.
_TODAY = datetime.datetime(2024, 7, 26)
# How a template fails on a conversation that it was not written for. Anything else, such as a
# `MemoryError`, says nothing about the record, and must not get it masked.
_REFUSALS = (jinja2.TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

_MAX_SOURCE = 1_000_000  # characters
_MAX_STEPS = 250_000  # for any conversation. `_Budget` raises this limit and the next for a large one.
_MAX_SIZE = 4_000_000  # characters of one value
_MAX_BITS = 4096
_MAX_CALL_DEPTH = 128
_CHARACTERS_PER_STEP = 1024
_CHARACTERS_PER_ITEM = 16

_TEXTS = (str, bytes)
_CONTAINERS: tuple[type[Any], ...] = (dict, list, tuple, range, type({}.items()), type({}.values()))
_DICT_ATTRIBUTES = frozenset(dir(dict))
# Methods and filters that can exhaust memory in one call, so that the result must be checked beforehand.
_GROWING = frozenset(
    {"batch", "center", "expandtabs", "format", "format_map", "indent", "join", "ljust", "replace", "rjust"}
    | {"round", "slice", "to_bytes", "tojson", "translate", "urlize", "wordwrap", "zfill"}
)
# Filters that never turn a list into text.
_LIST_FILTERS = frozenset(
    {"attr", "count", "d", "default", "dictsort", "first", "items", "last", "length", "list", "map"}
    | {"reject", "rejectattr", "reverse", "select", "selectattr"}
)


class Template:
    """A compiled chat template. `variables` holds the names that it mentions."""

    def __init__(self, source: str) -> None:
        if len(source) > _MAX_SOURCE:
            raise _faulty(f"it is longer than the limit of {_MAX_SOURCE:,} characters")
        sandbox = _Sandbox()
        try:
            tree = sandbox.parse(source)
            self.variables = frozenset(node.name for node in tree.find_all(nodes.Name))
            self._compiled = sandbox.from_string(_AddCounting().visit(tree).set_environment(sandbox))
        except jinja2.TemplateSyntaxError as error:
            raise _faulty(f"line {error.lineno} is not valid Jinja ({error.message})") from None
        except (RecursionError, MemoryError):  # Python's parser raises the second when its stack is full.
            raise _faulty("it cannot be compiled (it is nested too deeply)") from None
        except SyntaxError as error:  # such as a `break` outside any loop, or too many nested loops
            raise _faulty(f"it cannot be compiled ({error.msg})") from None
        # Each rendering copies the globals, which is slow for a ChainMap.
        self._compiled.globals = dict(self._compiled.globals)

    def render(self, variables: dict[str, Any]) -> str:
        """Raises `BadContent` if the template refuses, and `ConfigError` if it passes a limit."""
        reset = _BUDGET.set(_Budget(variables))
        try:
            # Unlike Jinja's `render`, this does not spend time on a traceback for each refusal.
            return _Sandbox.concat(self._compiled.root_render_func(self._compiled.new_context(variables)))
        except (SecurityError, OverflowError, RecursionError) as error:
            raise _faulty(f"the sandbox refused it ({error})") from None
        except _REFUSALS as error:
            raise BadContent(
                f"the chat template refuses it ({quoted(str(error))}). "
                "Change the conversation, or set tokenizer.chat_template."
            ) from None
        finally:
            _BUDGET.reset(reset)


def _faulty(problem: str) -> ConfigError:
    return run_error(f"tokenizer.chat_template: {problem}. Correct the template.")


class _Generation(jinja2.ext.Extension):
    """transformers' `{% generation %}` block, with which a template says what is trained."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        edge = nodes.Output([nodes.TemplateData(GENERATION)])
        return [edge, *body, edge]


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(layout: str) -> str:
    return _TODAY.strftime(layout)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter. Unlike Jinja's own, it neither sorts keys nor escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Charges calls, operators, filters and output to the budget. Passing a limit raises `SecurityError`."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, finalize=_written, optimized=False
        )
        del self.filters["random"], self.globals["lipsum"]
        self.globals.update(
            namespace=_Namespace, raise_exception=_raise_exception, strftime_now=_strftime_now
        )
        self.filters["tojson"] = _to_json
        self.filters = {name: _limited(name, function) for name, function in self.filters.items()}
        # With a space in their names, no template can call these itself.
        self.filters |= {"count step": _step, "count made": _made, "count written": _written}
        self._is_safe: dict[tuple[type, str], bool] = {}

    @staticmethod
    def concat(texts: Iterable[str]) -> str:
        """Joins the output of the template, a macro or a block."""
        texts = list(texts)
        _BUDGET.get().allocate(sum(map(len, texts)))
        return "".join(texts)

    def call(self, context: jinja2.runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _BUDGET.get()
        budget.spend(1)
        for scope in ("_block_vars", "_loop_vars"):  # Jinja passes them for functions that take its context.
            kwargs.pop(scope, None)
        method = getattr(function, "__wrapped__", function)  # Jinja's sandbox wraps `str.format`.
        name = getattr(method, "__name__", None)
        if name == "join" and args:
            args = (list(args[0]), *args[1:])
            _check_growth(name, args[0], [method.__self__])  # in the filter's order
        elif name in _GROWING:
            _check_growth(name, method.__self__, [*args, *kwargs.values()])
        if type(function) is types.BuiltinMethodType:  # such as `text.strip()`, which needs no context
            return _made(function(*args, **kwargs))
        budget.spend(7)  # A macro's call takes as long as eight turns of a loop.
        budget.call_depth += 1
        _check(budget.call_depth, _MAX_CALL_DEPTH, "levels of calls")
        result = super().call(context, function, *args, **kwargs)
        budget.call_depth -= 1
        return _made(result)

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            _check_growth("format", left, right if isinstance(right, tuple) else [right])
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check((left.bit_length() - 1) * right, _MAX_BITS, "bits in a number")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            _BUDGET.get().check_size(times * _shallow_size(repeated))
        return _made(super().call_binop(context, operator, left, right))

    # The next two decide as the base class does, but sooner. It spends most of a rendering there.

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is jinja2.runtime.LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = (type(obj), attr)
        if key not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]


class _Budget:
    """What one rendering has used. Its input is measured only once it passes a fixed limit."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._steps = self.call_depth = 0

    @functools.cached_property
    def _input_size(self) -> int:
        return _deep_size(self._variables, math.inf)

    @property
    def _max_size(self) -> int:
        return _MAX_SIZE + 16 * self._input_size

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            pairs = len(self._variables["messages"]) ** 2  # Real templates scan all messages for each one.
            _check(self._steps, _MAX_STEPS + 4 * self._input_size + 8 * pairs, "steps for a conversation")

    def check_size(self, size: int) -> None:
        if size > _MAX_SIZE:
            _check(size, self._max_size, "characters in a text or list")

    def measure(self, value: Any) -> int:
        """Counts a value that is about to become text, and returns its size."""
        size = _deep_size(value, _MAX_SIZE)
        if size > _MAX_SIZE:
            size = _deep_size(value, self._max_size)
        self.allocate(size)
        return size

    def allocate(self, size: int) -> None:
        self.check_size(size)
        self.spend(size // _CHARACTERS_PER_STEP)


_BUDGET: contextvars.ContextVar[_Budget] = contextvars.ContextVar("budget")


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # Its values would be written out uncounted.


class _AddCounting(jinja2.visitor.NodeTransformer):
    """Counts what Jinja's sandbox has no quick hook for: loops, `+`, `~` and slices."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        if node.test:
            node.test = _filtered(node.test, "count step")
        else:
            step = nodes.ExprStmt(_filtered(nodes.Const(None), "count step"))
            node.body.insert(0, step.set_lineno(node.lineno))
        return node

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.left, nodes.Filter) and node.left.name == "count made" and node.left.node:
            node.left = node.left.node  # One check serves a whole chain such as a + b + c.
        return _filtered(node, "count made")

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        node.nodes = [_filtered(self.visit(part), "count written") for part in node.nodes]
        return _filtered(node, "count made")

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "count made") if isinstance(node.arg, nodes.Slice) else node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _check(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise SecurityError(f"it needs more than the limit of {limit:,} {unit}")


def _step(value: Any) -> Any:
    _BUDGET.get().spend(1)
    return value


def _made(value: Any) -> Any:
    """Counts the result of an operation."""
    if isinstance(value, int):
        _check(value.bit_length(), _MAX_BITS, "bits in a number")
    elif type(value) is not str or len(value) >= _CHARACTERS_PER_STEP:
        _BUDGET.get().allocate(_shallow_size(value))
    return value


def _written(value: Any) -> Any:
    """Counts a value that is written out. A string was counted when it was made."""
    if not isinstance(value, str):
        _BUDGET.get().measure(value)
    return value


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter `function`, with its input and its result counted."""
    place = 1 if hasattr(function, "jinja_pass_arg") else 0  # Some get Jinja's context first.

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        if name not in _LIST_FILTERS:
            if isinstance(args[place], Iterator):  # It cannot be measured as it is.
                args = (*args[:place], list(map(_step, args[place])), *args[place + 1 :])
            if name in _GROWING:
                _check_growth(name, args[place], [*args[place + 1 :], *kwargs.values()])
            else:
                _written(args[place])
        return _made(function(*args, **kwargs))

    return limited


def _shallow_size(value: Any) -> int:
    if isinstance(value, _TEXTS):
        return len(value)
    return _CHARACTERS_PER_ITEM * len(value) if isinstance(value, _CONTAINERS) else 0


def _deep_size(value: Any, limit: float) -> int:
    """The size of all that `value` holds. It stops past `limit`: a list can hold another many times."""
    size, values = 0, [value]
    for item in values:
        if isinstance(item, _TEXTS):
            size += len(item)
        elif isinstance(item, _CONTAINERS):
            size += _CHARACTERS_PER_ITEM * len(item)
            if size > limit:
                break
            values += [*item, *item.values()] if isinstance(item, dict) else item
    return size


def _check_growth(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Checks the most that a call of `_GROWING` can make: its largest argument, in each possible place."""
    budget = _BUDGET.get()
    size = budget.measure(subject)
    numbers = [abs(argument) for argument in arguments if isinstance(argument, int)]
    places = size + 1
    if name == "replace" and arguments:
        places = str(subject).count(str(arguments[0]))
    elif name in ("join", "tojson") and isinstance(subject, _CONTAINERS):
        places = len(subject) if name == "join" else size // _CHARACTERS_PER_ITEM
    elif name == "round":
        _check(max(numbers, default=0), _MAX_BITS, "bits in a number")
    elif name in ("format", "format_map"):
        places = str(subject).count("%") + str(subject).count("{")
        layouts = " ".join(re.findall(r"%(?:\(\w*\))?[-+ #\d.*]*|:[^{}]*[{}]", str(subject)))
        size += sum(map(int, re.findall(r"\d{1,18}", layouts)))
        if "*" not in layouts and "{" not in layouts:  # No argument is a width.
            numbers = []
    budget.check_size(size + places * max([0, *numbers, *map(budget.measure, arguments)]))
