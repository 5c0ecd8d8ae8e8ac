"""Keeps control tokens apart from text that only spells them.

An encoder knows each control token under an *alias*, a text that no data can hold. A chat template's own
`<|im_end|>` is replaced by its alias. The same characters in a message are *hidden* while the template runs,
so that they escape that replacement and are encoded as text.
"""

import re
import uuid
from collections.abc import Mapping
from typing import Any

# No token depends on its value. It is ASCII without capitals, which normalisers and JSON leave alone.
SECRET = uuid.uuid4().hex[:16]

ALIAS_START = f"<{SECRET}:"
ALIAS = re.compile(rf"{ALIAS_START}(\d+)>")
_HIDDEN = re.compile(rf"<{SECRET}=(\d+)>")


def alias(token: int) -> str:
    return f"{ALIAS_START}{token}>"


class Controls:
    """A tokenizer's control tokens: `ids` by name, and `names` by id."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids, self.names = ids, {token: name for name, token in ids.items()}
        self._longest_first = longest_first = tuple(sorted(filter(None, ids), key=len, reverse=True))
        self._spelling = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.initials = {name[0] for name in longest_first}
        self.finals = {name[-1] for name in longest_first}
        self._aliases = {name: alias(token) for name, token in ids.items()}

    def spelt_in(self, text: str) -> bool:
        """Whether `text` spells a control token."""
        for initial in self.initials:
            if initial in text:  # Far quicker than the search, which most texts are spared.
                return self._spelling.search(text) is not None
        return False

    def at_start(self, text: str) -> str | None:
        """The control token that `text` starts in, but for white space."""
        text = text.lstrip()
        found = self._spelling.match(text) if text[:1] in self.initials else None
        return found[0] if found else None

    def at_end(self, text: str) -> str | None:
        """The control token that `text` ends in, but for white space."""
        text = text.rstrip()
        if text[-1:] in self.finals and text.endswith(self._longest_first):
            return next(filter(text.endswith, self._longest_first))
        return None

    def at_an_end(self, text: str) -> str | None:
        return self.at_start(text) or self.at_end(text)

    def hide(self, text: str) -> str:
        """Protects the control tokens that `text` spells from `aliased`."""
        return self._spelling.sub(lambda found: f"<{SECRET}={self.ids[found[0]]}>", text)

    def hide_within(self, value: Any) -> Any:
        """Applies `hide` to all texts of a JSON value."""
        if isinstance(value, str):
            return self.hide(value) if self.spelt_in(value) else value
        if isinstance(value, dict):
            return {self.hide_within(key): self.hide_within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide_within(item) for item in value]
        return value

    def reveal(self, text: str) -> str:
        """Undoes `hide`."""
        return _HIDDEN.sub(lambda found: self.names[int(found[1])], text)

    def aliased(self, text: str) -> str:
        """Turns spelt control tokens into their aliases, and hidden ones back into text."""
        runs = self._spelling.split(text)
        runs[1::2] = [self._aliases[name] for name in runs[1::2]]
        return self.reveal("".join(runs))
