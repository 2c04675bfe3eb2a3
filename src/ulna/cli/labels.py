"""Label files, and matching them to a model's classes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ulna import InputError
from ulna.cli.files import read_text
from ulna.cli.terminal import note

_NUMBERED = re.compile(r"(\d{1,9})(?:\s*[:,;]\s*|\.?\s+)(\S.*)")
_MOST_CLASSES = 1 << 20
_BACKGROUND = re.compile(r"_*(background|dummy|unlabell?ed|\?+)_*", re.IGNORECASE)


@dataclass(frozen=True)
class Labels:
    """One name a line, in the order of the classes or after each one's number."""

    lines: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> Labels:
        text = read_text(path).strip()
        if not text or "\0" in text:
            raise InputError(f"{path} holds no labels as UTF-8 text")
        return cls(tuple(line.strip() for line in text.split("\n")))

    def __len__(self) -> int:
        return sum(map(bool, self.lines))

    @cached_property
    def _numbered(self) -> dict[int, str]:
        """Empty unless each line has a number of its own."""
        numbered = {int(match[1]): match[2] for line in self.lines if (match := _NUMBERED.fullmatch(line))}
        return numbered if len(numbered) == len(self) else {}

    def name_of(self, number: float) -> str | None:
        """The name of a class that a model gives by number, which detectors store as a float."""
        if not float(number).is_integer():
            return None
        if self._numbered:
            return self._numbered.get(int(number))
        return self.lines[int(number)] if 0 <= number < len(self.lines) else None

    def in_order(self) -> list[str]:
        """A name for each number, where the count of classes is not known."""
        if numbered := self._numbered:
            return [numbered.get(number, "") for number in range(min(max(numbered) + 1, _MOST_CLASSES))]
        return list(self.lines)

    def for_classes(self, count: int) -> list[str] | None:
        """A name for each class, or None if these are not the labels of so many classes."""
        names = [line for line in self.lines if line]
        if numbered := self._numbered:
            if min(numbered) <= 1 and max(numbered) - min(numbered) + 1 == len(names):
                names = [numbered[number] for number in sorted(numbered)]
            elif len(names) != count:  # Otherwise the numbers belong to the names, as in "5 euro".
                return [numbered.get(number, "") for number in range(count)] if max(numbered) == count - 1 else None
        elif len(names) < len(self.lines) == count:
            return list(self.lines)
        if len(names) == count + 1 and _BACKGROUND.fullmatch(names[0]):
            return names[1:]
        if names and len(names) == count - 1 and not _BACKGROUND.fullmatch(names[0]):
            note(f"there are {len(names)} labels for {count} classes, so class 0 is taken to be the background")
            return ["background", *names]
        return names if len(names) == count else None
