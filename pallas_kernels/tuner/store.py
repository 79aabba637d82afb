"""Folders of tuning results: the user's cache, and the tables that ship with the package.

Every `*.json` file in a folder is read, so dropping an exported file there installs it. A result is written
to the file named after its device kind, under a lock and by an atomic rename. What cannot be read is
reported once and left as it is.
"""

import functools
import itertools
import os
import re
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from pallas_kernels.dispatch.notices import warn_once
from pallas_kernels.tuner.results import Result, UnreadableError, decode, encode

CACHE_VARIABLE = "PALLAS_KERNELS_CACHE_DIR"
TABLES = Path(__file__).parent / "tables"
LOCK_TIMEOUT_SECONDS = 60


class Store:
    """The results in one folder. A file is read again only when it has changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.RLock()
        self._files: dict[str, tuple[tuple[int, ...], list[Result]]] = {}
        self._unsaved: list[Result] = []

    def results(self) -> list[Result]:
        """All that can be read, the most recently written first."""
        with self._lock:
            previous, self._files = self._files, {}
            for stamp, path in sorted(self._stamps()):
                unchanged = path in previous and previous[path][0] == stamp
                self._files[path] = previous[path] if unchanged else (stamp, _read_or_warn(Path(path)))
            saved = [result for _, results in self._files.values() for result in results]
            return [*saved, *self._unsaved][::-1]

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def check_writable(self) -> None:
        """The lock alone shows nothing: its file may be left from when the folder could be written."""
        with self._writing():
            tempfile.TemporaryFile(dir=self.folder).close()

    def save(self, results: Sequence[Result]) -> None:
        """Where the folder cannot be written, the results still serve this process."""
        try:
            self.write(results)
        except OSError as error:
            warn_once(
                f"Cannot save tuning results in {self.folder} ({error.strerror or error}), so they last "
                f"only as long as this process. Set {CACHE_VARIABLE} to a writable folder."
            )
            with self._lock:
                self._unsaved += results

    def write(self, results: Sequence[Result]) -> None:
        """Adds results, replacing those with the same keys."""
        with self._writing():
            for kind in dict.fromkeys(result.device_kind for result in results):
                new = {result.key: result for result in results if result.device_kind == kind}
                path, entries = self._file_for(kind)
                kept = [entry for entry in entries if not (old := _parsed(entry)) or old.key not in new]
                write_atomically(path, encode([*kept, *(result.to_entry() for result in new.values())]))

    def remove(self, matches: Callable[[Result], bool]) -> int:
        """Deletes the results that match, and counts them. Unreadable and read-only files stay."""
        with self._lock:
            self._unsaved = [result for result in self._unsaved if not matches(result)]
        removed = 0
        if not self._stamps():
            return removed
        with self._writing():
            for path in filter(_is_writable, (Path(name) for _, name in self._stamps())):
                try:
                    entries, status = decode(path.read_bytes()), path.stat()
                except (UnreadableError, OSError):
                    continue
                kept = [entry for entry in entries if not (result := _parsed(entry)) or not matches(result)]
                removed += len(entries) - len(kept)
                if not kept and entries:
                    path.unlink()
                elif len(kept) < len(entries):
                    write_atomically(path, encode(kept))
                    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # Newer files still decide.
        return removed

    def _stamps(self) -> list[tuple[tuple[int, ...], str]]:
        try:
            paths = [file.path for file in os.scandir(self.folder) if file.name.lower().endswith(".json")]
            return [(stamp, path) for path in paths if (stamp := _stamp(path))]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            warn_once(f"Cannot list the tuning results in {self.folder}: {error.strerror}.")
            return []

    def _writing(self) -> filelock.BaseFileLock:
        self.folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.folder / ".lock", timeout=LOCK_TIMEOUT_SECONDS)

    def _file_for(self, device_kind: str) -> tuple[Path, list[Any]]:
        """The first of the device's files that can be rewritten without loss, with its entries."""
        superseded = self._superseded_files()
        for path in _file_names(self.folder, device_kind):
            if not path.exists():
                return path, []
            if path in superseded:
                continue
            try:
                if _is_writable(path):
                    return path, decode(path.read_bytes())
                warn_once(f"{path} is read-only, so new tuning results go to a file beside it.")
            except (UnreadableError, OSError):
                continue
        raise AssertionError("The file names never run out.")

    def _superseded_files(self) -> set[Path]:
        """Those with a result that a newer file replaces. Rewriting one would bring that result back."""
        found: set[Path] = set()
        newer: set[Any] = set()
        with self._lock:
            self.results()
            for name, (_, results) in reversed(self._files.items()):
                keys = {result.key for result in results}
                if keys & newer:
                    found.add(Path(name))
                newer |= keys
        return found


def _is_writable(path: Path) -> bool:
    """By its mode. A rename would replace a read-only file, but its owner meant it to stay."""
    return bool(path.stat().st_mode & stat.S_IWUSR)


def _stamp(path: str) -> tuple[int, ...] | None:
    """It changes when the file does. None for a folder, or a file that another process has just deleted."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return (status.st_mtime_ns, status.st_size, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _file_names(folder: Path, device_kind: str) -> Iterator[Path]:
    stem = re.sub(r"[^a-z0-9]+", "-", device_kind.lower()).strip("-") or "device"
    yield folder / f"{stem}.json"
    yield from (folder / f"{stem}.{number}.json" for number in itertools.count(2))


def _parsed(entry: Any) -> Result | None:
    try:
        return Result.from_entry(entry)
    except UnreadableError:
        return None


def read(path: Path) -> list[Result]:
    """The results in one file. Damaged entries are skipped one by one, under a single warning."""
    results, faults = [], []
    for number, entry in enumerate(decode(path.read_bytes()), start=1):
        try:
            results.append(Result.from_entry(entry))
        except UnreadableError as error:
            faults.append(f"entry {number}: {error}")
    if faults:
        warn_once(f"Skipping {len(faults)} of the tuning results in {path}: {'; '.join(faults[:3])}.")
    return results


def _read_or_warn(path: Path) -> list[Result]:
    try:
        return read(path)
    except (UnreadableError, OSError) as error:
        warn_once(f"Ignoring the tuning file {path}: {error}. It is left untouched.")
        return []


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whenever the writer is killed. Links and modes stay."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@functools.cache
def at(folder: Path) -> Store:
    return Store(folder)


def user() -> Store:
    folder = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("pallas-kernels")
    return at(Path(os.path.expanduser(folder)).absolute())


@functools.cache
def shipped() -> list[Result]:
    return at(TABLES).results()
