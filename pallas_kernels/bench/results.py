"""The benchmark's results file, and what its rows mean."""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import jax

from pallas_kernels.bench.cases import CASES
from pallas_kernels.bench.race import OURS
from pallas_kernels.store import mode
from pallas_kernels.store.folders import write_atomically
from pallas_kernels.workloads.reading import read_object

FORMAT = "pallas-kernels benchmark"
VERSION = 1
_PACKAGES = ("pallas-kernels", "jaxlib", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12", "nvidia-cublas")
_PEER_PACKAGES = ("tokamax", "torch", "fa3-fwd", "flash-attn3-jax")
_ORDER = {(case.name, case.pass_name): index for index, case in enumerate(CASES)}


@dataclasses.dataclass(frozen=True)
class Row:
    """One pass of one case."""

    entry: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.entry[name]

    @property
    def key(self) -> tuple[Any, ...]:
        place = _ORDER.get((self["case"], self["pass"]), len(_ORDER))
        return (
            place,
            self["case"],
            self["pass"],
            self["implementation"] or "",
            bool(self["sustained_seconds"]),
            self.lowered_for or "",
        )

    @property
    def lowered_for(self) -> str | None:
        return self.entry.get("lowered_for")

    def of(self, contender: str) -> dict[str, Any]:
        return self["contenders"].get(contender, {})

    def time(self, contender: str | None) -> float | None:
        """In microseconds. None if it did not run, or was wrong."""
        return self.of(contender or "").get("microseconds")

    @property
    def baseline(self) -> str | None:
        timed = {name: time for name in self["baseline"] if (time := self.time(name))}
        return min(timed, key=timed.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The baseline's time over ours."""
        return self.ratio_to(self.baseline)

    def ratio_to(self, peer: str | None) -> float | None:
        ours, theirs = self.time(OURS), self.time(peer)
        return theirs / ours if ours and theirs else None

    @property
    def is_ours(self) -> bool:
        """Whether Pallas kernels did all of the work, and no library any of it."""
        return bool(self["ran"]) and not any(entry["is_library"] for entry in self["ran"])

    @property
    def implementations(self) -> str:
        names = dict.fromkeys(entry["kernel"].partition("/")[0] for entry in self["ran"])
        return " + ".join(names) or self["implementation"] or ""

    @property
    def failure(self) -> str | None:
        return self.of(OURS).get("failure")


@dataclasses.dataclass
class Results:
    device_kind: str
    rows: list[Row] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            document = read_object(path)
            if document.get("format") != FORMAT or document.get("version") != VERSION:
                raise ValueError(f'it is not version {VERSION} of the format "{FORMAT}".')
            results = cls(document["device_kind"])
            results.add(map(Row, document["rows"]))
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path}: it is damaged ({error!r}).") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        return results

    def add(self, rows: Iterable[Row]) -> None:
        """A row replaces an earlier one whole, as a ratio holds only within one run."""
        by_key = {row.key: row for row in (*self.rows, *rows)}
        self.rows = [by_key[key] for key in sorted(by_key)]

    def check_card(self, device_kind: str, path: Path) -> None:
        if device_kind != self.device_kind:
            raise ValueError(
                f"{path} holds results for {self.device_kind}, not {device_kind}. Use another file."
            )

    def write(self, path: Path) -> None:
        header = json.dumps({"format": FORMAT, "version": VERSION, "device_kind": self.device_kind})
        rows = ",\n".join(json.dumps(row.entry) for row in self.rows)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, f'{header[:-1]}, "rows": [\n{rows}\n]}}\n')


def circumstances(commit: str | None) -> dict[str, Any]:
    """What a row was measured with. It names no user, host or path, so the file is safe to send."""
    versions = {"python": platform.python_version(), "jax": jax.__version__}
    for package in (*_PACKAGES, *_PEER_PACKAGES):
        for distribution in importlib.metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return {
        "date": datetime.date.today().isoformat(),
        "commit": commit or _commit(),
        "versions": versions,
        "runtime": " ".join(jax.local_devices()[0].client.platform_version.split()),
        "tuning": mode.current().name,
    }


def _commit() -> str | None:
    """From git in a checkout, from a COMMIT file in a copy of one, or from pip's note of a git install."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return _checked_out(root)
    if (root / "COMMIT").is_file():
        return (root / "COMMIT").read_text().strip()[:12]
    for distribution in importlib.metadata.distributions(name="pallas-kernels"):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def _checked_out(root: Path) -> str:
    """It ends in "-dirty" if any tracked file has changed, but for the results that earlier runs wrote."""

    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", *arguments], cwd=root, capture_output=True, text=True, check=True
        ).stdout

    changes = git("status", "--porcelain", "--untracked-files=no", "--", ".", ":!benchmarks/results")
    return git("rev-parse", "--short=12", "HEAD").strip() + "-dirty" * bool(changes)
