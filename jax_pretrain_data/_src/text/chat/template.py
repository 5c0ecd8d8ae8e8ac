"""Jinja as chat templates expect it, in a sandbox, and without any source of change between runs."""

import datetime
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, quoted, run_error
from jax_pretrain_data._src.text.chat.sandbox import Sandbox
from jax_pretrain_data._src.text.controls import SECRET

_MAX_SOURCE = 1_000_000  # characters
# What `{% generation %}` and `{% endgeneration %}` render as.
GENERATION = f"<{SECRET}|>"
# Today's date would give hosts different tokens. Llama's templates fall back on this one.
_TODAY = datetime.datetime(2024, 7, 26)
# How a template fails on a conversation that it was not written for. Anything else, such as a
# `MemoryError`, says nothing about the record, and must not get it masked.
_REFUSALS = (jinja2.TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Template:
    """A compiled chat template."""

    def __init__(self, source: str) -> None:
        if len(source) > _MAX_SOURCE:
            raise _faulty(f"it is longer than the limit of {_MAX_SOURCE:,} characters")
        self._sandbox = Sandbox(
            {"tojson": _to_json},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, jinja2.ext.loopcontrols],
        )
        self._sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        del self._sandbox.filters["random"], self._sandbox.globals["lipsum"]
        try:
            tree = self._sandbox.parse(source)
            self.variables = frozenset(node.name for node in tree.find_all(jinja2.nodes.Name))
            self._compiled = self._sandbox.compile_tree(tree)
        except jinja2.TemplateSyntaxError as error:
            raise _faulty(f"line {error.lineno} is not valid Jinja ({error.message})") from None
        except (RecursionError, MemoryError):  # Python's parser raises the second when its stack is full.
            raise _faulty("it cannot be compiled (it is nested too deeply)") from None
        except SyntaxError as error:  # such as a `break` outside any loop, or too many nested loops
            raise _faulty(f"it cannot be compiled ({error.msg})") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        """Raises `BadContent` if the template refuses, and `ConfigError` if it passes a limit."""
        try:
            return self._sandbox.render(self._compiled, variables)
        except (jinja2.sandbox.SecurityError, OverflowError, RecursionError) as error:
            raise _faulty(f"the sandbox refused it ({error})") from None
        except _REFUSALS as error:
            raise BadContent(
                f"the chat template refuses it ({quoted(str(error))}). "
                "Change the conversation, or set tokenizer.chat_template."
            ) from None


class _Generation(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        edge = jinja2.nodes.Output([jinja2.nodes.TemplateData(GENERATION)])
        return [edge, *body, edge]


def _faulty(problem: str) -> ConfigError:
    return run_error(f"tokenizer.chat_template: {problem}. Correct the template.")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(layout: str) -> str:
    return _TODAY.strftime(layout)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, it neither sorts keys nor escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
