"""Named checks, which refuse input that is probably a mistake unless the `allow` key lists them.

A check only refuses: it never changes a token or a row. That is why `allow` is in no fingerprint or cache
key. What a check finds while a cache entry is built is stored in the entry, and reported again when the entry
is opened, so a start from a prepared cache is refused as the first start was.
"""

import contextlib
import contextvars
import dataclasses
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from jax_pretrain_data._src.core.errors import ConfigError, quoted, run_error, suggest

# `docs/running/troubleshooting.md` says what each one refuses.
Check = Literal[
    "held_out_files",
    "split_by_place",
    "duplicate_files",
    "unread_files",
    "missing_side_files",
    "missing_columns",
    "ignored_columns",
    "unparsed_text",
    "repeated_prompt",
    "empty_prompt",
    "dropped_content",
    "untrained_records",
    "unused_template_variables",
    "suspect_ids",
    "shifted_labels",
    "dropped_labels",
    "colliding_labels",
    "dark_images",
    "joined_rows",
    "endless_answers",
    "images_in_answers",
    "templated_text",
    "normalized_bytes",
    "restart_epoch",
    "skipped_rows",
    "unchecked_hosts",
]
# Those that `allow` takes. For the other, `tokenizer.parse_special_tokens` says what is meant.
NAMES: tuple[Check, ...] = tuple(name for name in typing.get_args(Check) if name != "templated_text")
Findings = dict[Check, str]  # the first problem that each check found


def parse_allow(given: Any) -> tuple[Check, ...]:
    """The value of an `allow` key: one name, or a list of them."""
    names = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(names, list | tuple):
        raise ConfigError(f"allow: got {quoted(given)}, but it must be a list, such as [held_out_files].")
    for name in names:
        if name not in NAMES:
            raise ConfigError(f"allow: there is no check {quoted(name)}. {suggest(name, NAMES)}")
    return tuple(dict.fromkeys(names))


@dataclasses.dataclass(frozen=True)
class Checks:
    """The `allow` keys that hold for a run, or for one of its sources."""

    of_run: Sequence[Check] = ()
    of_source: Sequence[Check] = ()
    source: str | None = None  # the name of a source that has an `allow` key to add to
    by_keys: Sequence[Check] = ()  # those that another key settles

    def allows(self, check: Check) -> bool:
        return check in (*self.of_run, *self.of_source, *self.by_keys)

    def report(self, check: Check, problem: str) -> None:
        """Raises a `ConfigError` unless `check` is allowed.

        Args:
            problem: Whole sentences that name the place, the cause and the usual fix.
        """
        held, collectors = _held.get(), _collectors.get()
        if held is not None:
            held.setdefault(check, problem)
            return
        if not self.allows(check):
            if check not in NAMES:  # The problem ends in the key to set.
                raise run_error(problem)
            owner = "the config" if self.source is None else f"source {self.source!r}"
            names = [*(self.of_run if self.source is None else self.of_source), check]
            raise run_error(f"{problem} If you mean it, add this to {owner}:", f"allow: [{', '.join(names)}]")
        for findings in collectors:
            findings.setdefault(check, problem)

    def report_each(self, findings: Mapping[Check, str]) -> None:
        for check, problem in findings.items():
            self.report(check, problem)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes these the checks that the function `report` uses."""
        reset = _active.set(self)
        try:
            yield
        finally:
            _active.reset(reset)


_active = contextvars.ContextVar("active", default=Checks())  # noqa: B039 (it is immutable)
_collectors: contextvars.ContextVar[tuple[Findings, ...]] = contextvars.ContextVar("collectors", default=())
_held: contextvars.ContextVar[Findings | None] = contextvars.ContextVar("held", default=None)


def report(check: Check, problem: str) -> None:
    """Raises `problem` as a `ConfigError`, unless the `allow` key names `check`, which is one of `NAMES`.

    Call it while a source opens or its cache is built, as from a format's `shards`, `scan` or `ranges`.
    """
    _active.get().report(check, problem)


@contextlib.contextmanager
def collecting() -> Iterator[Findings]:
    """Collects the findings that are allowed, for an entry to store."""
    findings: Findings = {}
    reset = _collectors.set((*_collectors.get(), findings))
    try:
        yield findings
    finally:
        _collectors.reset(reset)


@contextlib.contextmanager
def holding() -> Iterator[Findings]:
    """Holds findings back, so that a caller who knows the file and record can report them with that place."""
    findings: Findings = {}
    reset = _held.set(findings)
    try:
        yield findings
    finally:
        _held.reset(reset)
