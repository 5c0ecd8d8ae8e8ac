"""The errors that users meet, and the pieces their messages share."""

import contextlib
import difflib
import errno
import importlib
import logging
import re
import reprlib
from collections.abc import Iterable, Iterator
from types import ModuleType

# Control codes, line separators, marks that reorder text, and the surrogates that stand for stray bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_QUOTE = 400


def printable(text: str, keep: str = "") -> str:
    r"""`text` with its control characters, other than those in `keep`, spelt out.

    >>> print(printable("a\x1b[2J\n"))
    a\x1b[2J\n
    """
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def _make_printable(record: logging.LogRecord) -> bool:
    """Keeps a file's name from forging a line of the log, whichever handler writes it."""
    message = record.getMessage()
    if _UNPRINTABLE.search(message):
        record.msg, record.args = printable(message), ()
    return True


logger = logging.getLogger("jax_pretrain_data")
logger.addFilter(_make_printable)


class _PrintableError(ValueError):
    """Each argument is one line of the message. Control characters within a line are spelt out."""

    def __init__(self, *lines: object) -> None:
        super().__init__(*(printable(str(line)) for line in lines))

    def __str__(self) -> str:
        return "\n".join(self.args)


class ConfigError(_PrintableError):
    """A setting is wrong. The message gives the key, the value, the rule and the fix."""

    _is_complete = False  # whether `keys_of` leaves it as it is


def run_error(*lines: object) -> ConfigError:
    """An error that starts with a key of the run, such as `tokenizer`, although a source may have met it."""
    error = ConfigError(*lines)
    error._is_complete = True
    return error


class DataError(_PrintableError):
    """Stored data is wrong. The message gives the file and record, the rule and the fix."""


class BadContent(Exception):
    """Why one record is unusable. The loader adds its location, and `bad_records` decides what follows."""


@contextlib.contextmanager
def prefixed(prefix: str) -> Iterator[None]:
    """Puts `prefix` before the message of a `ConfigError`, which starts with its own key."""
    try:
        yield
    except ConfigError as error:
        first, *others = error.args or [""]
        raise ConfigError(prefix + first, *others).with_traceback(error.__traceback__) from None


@contextlib.contextmanager
def keys_of(parent: str) -> Iterator[None]:
    """Completes the key in a `ConfigError` with its `parent`, unless it is one of the run's."""
    try:
        yield
    except ConfigError as error:
        if error._is_complete:
            raise
        with prefixed(f"{parent}."):
            raise


@contextlib.contextmanager
def keys_of_run(are_the_runs: bool = True) -> Iterator[None]:
    """For code that cannot know whether its keys were written for the run or for one source."""
    try:
        yield
    except ConfigError as error:
        if not are_the_runs or error._is_complete:
            raise
        raise run_error(*error.args).with_traceback(error.__traceback__) from None


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence with the closest choice, or else the choices.

    >>> suggest("sede", ["seed", "steps"])
    "Did you mean 'seed'?"
    """
    names = list(choices)
    if not names:
        return "There is nothing to choose from, so remove it."
    spelling = word[:_LONGEST_QUOTE] if isinstance(word, str) else quoted(word)
    by_lower_case = {name.lower(): name for name in names}
    for close in difflib.get_close_matches(spelling.lower(), by_lower_case):
        if _is_slip(spelling.lower(), close):
            return f"Did you mean {by_lower_case[close]!r}?"
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def _is_slip(given: str, name: str) -> bool:
    """Whether the words in which two names differ are alike too.

    >>> _is_slip("pad_idx", "pad_id"), _is_slip("pad_side", "pad_id")
    (True, False)
    """
    ours, theirs = given.split("_"), name.split("_")
    shared = {*ours} & {*theirs}
    one, other = ("".join(word for word in words if word not in shared) for words in (ours, theirs))
    return not (shared and one and other) or difflib.SequenceMatcher(None, one, other).ratio() >= 0.7


_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 80
_repr.maxlevel = 4


def quoted(value: object) -> str:
    """A user's value for a message: short, and with control characters escaped."""
    text = _repr.repr(value)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def already_exists(path: str) -> FileExistsError:
    return FileExistsError(
        errno.EEXIST, "It exists. Choose another path, or pass overwrite=True in Python", path
    )


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This feature needs {module!r}, which comes with the {extra!r} extra. "
            f"In a checkout of jax_pretrain_data, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
