"""Where a task writes its files, when it runs on a machine that cannot see them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from memtune.storage import files


@dataclass(frozen=True)
class Folder:
    """A folder that many tasks write in.

    Attributes:
        own: The name of the folder in it that is this task's alone.
        needed: The names of those that it reads.
    """

    path: Path
    own: str
    needed: Sequence[str] = ()

    def read(self) -> dict[str, bytes]:
        """Returns the files that the task needs, by relative path."""
        trees = (files.read_tree(self.path / name, self.path) for name in self.needed)
        return {name: data for tree in trees for name, data in tree.items()}

    def take_back(self, written: Mapping[str, bytes]) -> None:
        """Saves what the task wrote, but over no file of another's."""
        for name, data in written.items():
            if not Path(name).is_relative_to(self.own) and (self.path / name).exists():
                warnings.warn(
                    f"Several trials wrote {name}, each on its own node and without seeing the "
                    "others' file. The later ones' are in their own trials' folders.",
                    stacklevel=2,
                )
                name = f"{self.own}/{name}"
            files.write_tree(self.path, {name: data})
