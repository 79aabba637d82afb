"""A digest of the source that generates kernels. It is imported before the rest of the package."""

import functools
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path


class Source:
    """A package's files as they were when it was imported."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._paths = [path for path in root.rglob("*.py") if path.stem.isidentifier()]
        self._names = list(map(str, self._paths))
        self._imported = self._stamps()

    def digest(self) -> str | None:
        """None once a file has changed, since the process may then run old code, new code or a mixture."""
        try:
            digest = self._digest
        except OSError:
            return None
        return digest if self._imported and self._stamps() == self._imported else None

    @functools.cached_property
    def _digest(self) -> str:
        return digest_files(self._root, self._paths)

    def _stamps(self) -> list[tuple[int, int]]:
        try:
            return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, self._names)]
        except OSError:
            return []


def digest_files(root: Path, paths: Iterable[Path]) -> str:
    """Of their names below `root` and their contents, so a copy in another place has the same."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(path.relative_to(root).as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


PACKAGE = Source(Path(__file__).parents[1])
