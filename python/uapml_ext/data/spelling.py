"""How a data set is spelled: `PATH`, followed by `+rotations` or not."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from uapml_ext.data.rotations import ROTATIONS


@dataclass(frozen=True)
class Spelling:
    path: Path  # absolute
    rotations: bool

    @classmethod
    def of(cls, source: str | os.PathLike[str]) -> Self:
        """What a user meant. A path that exists is always that path."""
        text = os.fspath(source)
        rotations = text.endswith(ROTATIONS) and not _absolute(text).exists()
        return cls(_absolute(text.removesuffix(ROTATIONS) if rotations else text), rotations)

    def __str__(self) -> str:
        return str(self.path) + ROTATIONS * self.rotations


def portable(source: str | os.PathLike[str]) -> str:
    """A spelling that means the same data set from any working folder."""
    return str(Spelling.of(source))


def _absolute(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))
