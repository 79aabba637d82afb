"""Folders of tuning results: the user's cache, and the tables that ship with the package.

Every `*.json` file in a folder is read, so dropping an exported file there installs it. A result is written
to a file named after its device kind, under a lock and by an atomic rename. Where files disagree, their
names decide. What cannot be read is reported once and left as it is.
"""

import contextlib
import errno
import functools
import itertools
import operator
import os
import re
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import platformdirs

from pallas_kernels.core.notices import warn_once
from pallas_kernels.store.results import Result, UnreadableError, decode, encode

CACHE_VARIABLE = "PALLAS_KERNELS_CACHE_DIR"
TABLES = Path(__file__).parent / "tables"
LOCK_TIMEOUT_SECONDS = 60

type _Rank = tuple[int, str]


class _Writer(NamedTuple):
    """Users of a shared folder cannot open each other's locks, so each has its own lock and files."""

    user: int
    """As the file system records it."""
    tag: str
    """Part of the names of the user's files. The folder's owner has none."""

    def may_rewrite(self, path: Path) -> bool:
        """A rename would replace a read-only file too, but its owner meant it to stay."""
        status = path.stat()
        return status.st_uid == self.user and bool(status.st_mode & stat.S_IWUSR)


class Store:
    """The results in one folder. A file is read again only when it has changed."""

    def __init__(self, folder: Path, fault: str = "") -> None:
        """`fault` says why the folder cannot be located. Results then stay in memory."""
        self.folder, self._fault = folder, fault
        self._lock = threading.RLock()
        self._files: dict[Path, tuple[tuple[int, ...], list[tuple[_Rank, Result]]]] = {}
        self._unsaved: list[Result] = []

    def results(self) -> list[Result]:
        """Every readable result. Of several for one problem, the first takes precedence."""
        with self._lock:
            return [*(result for _, result in self._ranked()), *self._unsaved][::-1]

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def check_writable(self) -> None:
        with self._writing():
            pass

    def save(self, results: Sequence[Result]) -> None:
        """Never raises. Results that cannot be written stay in memory, and are retried with the next save."""
        with self._lock:
            self._unsaved += results
            try:
                self.write(self._unsaved)
                self._unsaved = []
            except Exception as error:  # Not only OSError: the user's program may be being compiled.
                warn_once(
                    f"Cannot save tuning results in {self.folder} ({reason(error)}), so they last only as "
                    f"long as this process. {CACHE_VARIABLE} names another folder."
                )

    def write(self, results: Sequence[Result]) -> None:
        """Adds results, replacing those with the same keys."""
        with self._writing() as writer:
            for kind in dict.fromkeys(result.device_kind for result in results):
                new = {result.key: result for result in results if result.device_kind == kind}
                for path in self._writable_paths(list(new.values()), writer):
                    if text := _with_results(path, new, writer):
                        write_atomically(path, text)
                        break

    def remove(self, matches: Callable[[Result], bool]) -> int:
        """Deletes the results that match, and counts them. Only readable files of the user's are changed."""
        with self._lock:
            self._unsaved = [result for result in self._unsaved if not matches(result)]
        pattern, removed = _temporary_name("*.json", "[0-9]*.[0-9]*"), 0
        leftovers = list(self.folder.glob(pattern, case_sensitive=False))
        if not self._stamps() and not leftovers:
            return removed
        with self._writing() as writer:
            for temporary in leftovers:
                with contextlib.suppress(FileNotFoundError):  # Its writer was alive, and has renamed it.
                    if writer.may_rewrite(temporary):
                        temporary.unlink()
            for path in self._stamps():
                try:
                    entries = decode(path.read_bytes()) if writer.may_rewrite(path) else []
                except (UnreadableError, OSError):
                    continue
                kept = [entry for entry in entries if not (result := _parsed(entry)) or not matches(result)]
                removed += len(entries) - len(kept)
                if not kept and entries:
                    path.unlink()
                elif len(kept) < len(entries):
                    write_atomically(path, encode(kept))
        return removed

    def _ranked(self) -> list[tuple[_Rank, Result]]:
        """The saved results, the lowest rank first, and within a file the oldest."""
        with self._lock:
            previous, self._files = self._files, {}
            for path, stamp in self._stamps().items():
                if path in previous and previous[path][0] == stamp:
                    self._files[path] = previous[path]
                    continue
                try:
                    self._files[path] = stamp, [(_rank(path, x.device_kind), x) for x in read(path)]
                except (UnreadableError, OSError) as error:
                    self._files[path] = stamp, []
                    _warn_of_file(path, error)
            everything = (pair for _, pairs in self._files.values() for pair in pairs)
            return sorted(everything, key=operator.itemgetter(0))

    def _stamps(self) -> dict[Path, tuple[int, ...]]:
        try:
            paths = [] if self._fault else list(self.folder.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            warn_once(f"Cannot list the tuning results in {self.folder}: {reason(error)}.")
            return {}
        return {x: stamp for x in paths if x.name.lower().endswith(".json") and (stamp := _stamp(x))}

    @contextlib.contextmanager
    def _writing(self) -> Iterator[_Writer]:
        if self._fault:
            raise OSError(errno.ENOENT, self._fault)
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.folder) as probe:  # A mount may give all users' files one owner.
            user = os.fstat(probe.fileno()).st_uid
        # The thread's lock comes first everywhere, so that two threads cannot each hold one of the two.
        with self._lock, filelock.FileLock(self.folder / f".lock.user{user}", timeout=LOCK_TIMEOUT_SECONDS):
            yield _Writer(user, "" if user == self.folder.stat().st_uid else f".user{user}")

    def _writable_paths(self, results: Sequence[Result], writer: _Writer) -> Iterator[Path]:
        """The writer's paths for a device's results, from the first that outranks every existing file."""
        kind, problems = results[0].device_kind, {result.problem_key for result in results}
        highest = max((rank for rank, old in self._ranked() if old.problem_key in problems), default=(1, ""))
        for number in itertools.count(max(1, highest[0])):
            path = self.folder / f"{_stem(kind)}{f'.{number}' * (number > 1)}{writer.tag}.json"
            if _rank(path, kind) >= highest:
                yield path


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _stem(device_kind: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", device_kind.lower()).strip("-") or "device"


def _rank(path: Path, device_kind: str) -> _Rank:
    """The higher rank wins: h100.2.json over h100.json, and that over any file not named after the device."""
    match = re.fullmatch(rf"{_stem(device_kind)}(?:\.([0-9]{{1,9}}))?(?:\.user[0-9]+)?\.json", path.name)
    return (int(match[1] or 1) if match else 0), path.name


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Changes whenever the file does. None for a folder, a broken link, or a file that has just gone."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        _warn_of_file(path, error)
        return None
    stamp = status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
    return stamp if stat.S_ISREG(status.st_mode) else None


def _with_results(path: Path, new: dict[Any, Result], writer: _Writer) -> str | None:
    """The file's text with the `new` results, by key. None if it cannot be rewritten without loss."""
    added = [result.to_entry() for result in new.values()]
    if not os.path.lexists(path):
        return encode(added)
    with contextlib.suppress(UnreadableError, OSError):
        if _stamp(path) and writer.may_rewrite(path):
            entries = decode(path.read_bytes())
            return encode([*(x for x in entries if not (old := _parsed(x)) or old.key not in new), *added])
        if _stamp(path):
            warn_once(f"{path} is read-only or another user's, so new tuning results go to a file beside it.")
    return None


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


def _warn_of_file(path: Path, error: Exception) -> None:
    warn_once(f"Ignoring the tuning file {path}: {reason(error)}. It is left untouched.")


def _temporary_name(name: str, writer: str) -> str:
    return f".{name}.{writer}.tmp"


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whenever the writer is killed. Links and modes stay."""
    path = Path(os.path.realpath(path))
    temporary = path.with_name(_temporary_name(path.name, f"{os.getpid()}.{threading.get_ident()}"))
    try:
        with errors_with_path(path):
            with temporary.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, temporary)
            temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def errors_with_path(path: str | os.PathLike[str]) -> Iterator[None]:
    """Adds the path to an `OSError`, which lacks it after a failed write, as on a full disk."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, reason(error), os.fspath(path)) from None


at = functools.cache(Store)
"""`at(folder)` gives the process's one `Store` for that folder."""


def user() -> Store:
    named = os.environ.get(CACHE_VARIABLE)
    try:
        return at(Path(named or platformdirs.user_cache_dir("pallas-kernels")).expanduser().absolute())
    except (RuntimeError, OSError) as error:  # There is no home folder, or the working one was deleted.
        return at(Path(named or "the user's cache folder"), reason(error))


@functools.cache
def shipped() -> list[Result]:
    return at(TABLES).results()
