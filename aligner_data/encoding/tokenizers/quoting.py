"""Keep a control token that is typed inside a message as text.

Its first character is swapped for a private-use one, here `§`, before the template runs. Afterwards the two
spellings trade places, and a tokenizer that knows the control tokens only by their disguises reads the result:

    rendered     <|im_start|>user\\nWhat is §|im_end|>?<|im_end|>
    tokenized    §|im_start|>user\\nWhat is <|im_end|>?§|im_end|>

No offset moves, and the quote is tokenized together with the text around it.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from aligner_data.errors import BadRow

_FIRST_STAND_IN = 0x10FF00


class ControlTokens:
    """The tokens that only a template may write."""

    def __init__(self, tokens: Iterable[str]) -> None:
        names = sorted({token for token in tokens if token.strip()}, key=lambda token: (-len(token), token))
        self._initials = sorted({name[0] for name in names})
        self.disguises = {name: chr(_FIRST_STAND_IN + self._initials.index(name[0])) + name[1:] for name in names}
        self._traded = self.disguises | {disguise: name for name, disguise in self.disguises.items()}
        self._names = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._either = re.compile("|".join(map(re.escape, [*names, *self.disguises.values()])) or "(?!)")

    def found_in(self, value: Any) -> list[str]:
        """The control tokens in a string, or in the strings of lists and dicts at any depth, in sorted order."""
        text = value if isinstance(value, str) else "\0".join(_strings(value))
        for initial in self._initials:
            if initial in text:  # This scans many times faster than a pattern does, and rules out most text.
                return sorted(set(self._names.findall(text)))
        return []

    def disguise(self, value: Any) -> Any:
        """A copy of `value` in which no string holds a control token."""
        if isinstance(value, str):
            if any(chr(_FIRST_STAND_IN + number) in value for number in range(len(self._initials))):
                raise BadRow("A message quotes a control token, and also holds the private-use character U+10FFxx.")
            count = 1
            while count:  # One token may start inside another.
                value, count = self._names.subn(lambda match: self.disguises[match[0]], value)
            return value
        if isinstance(value, dict):
            return {self.disguise(key): self.disguise(item) for key, item in value.items()}
        return [self.disguise(item) for item in value] if isinstance(value, list | tuple) else value

    def trade(self, text: str) -> str:
        """`text` with the template's control tokens disguised, and the quoted ones spelled as they were typed."""
        traded = self._either.sub(lambda match: self._traded[match[0]], text)
        leftovers = self._either.sub("", text).lower()
        if re.search(r"[\U0010ff00-\U0010ffff]|\\udbff\\udf|\\u0010ff", leftovers):
            raise BadRow("A message quotes a control token in a place where the chat template rewrites it.")
        return traded


def _strings(container: Any) -> Iterator[str]:
    for item in [*container, *container.values()] if isinstance(container, dict) else container:
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict | list | tuple):
            yield from _strings(item)
