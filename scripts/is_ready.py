"""Exits with 0 if this Python already has the package's dependencies, and those of the extras named."""

import importlib.metadata
import pathlib
import re
import sys
import tomllib
from collections.abc import Iterator
from typing import Any


def requirements(project: dict[str, Any], extras: list[str]) -> Iterator[str]:
    for extra in extras:
        for requirement in project["optional-dependencies"][extra]:
            if own := re.fullmatch(r"pallas-kernels\[(.*)\]", requirement):
                yield from requirements(project, own[1].split(","))
            else:
                yield requirement


def release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def is_installed(requirement: str) -> bool:
    name, _, minimum = requirement.partition(">=")
    try:
        return release(importlib.metadata.version(name)) >= release(minimum)
    except importlib.metadata.PackageNotFoundError:
        return False


def main(extras: list[str]) -> bool:
    project = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    needs_cuda = any(extra.startswith("cuda") for extra in extras)
    if needs_cuda and not any(is_installed(f"jax-cuda{version}-plugin") for version in (12, 13)):
        return False
    others = [extra for extra in extras if extra and not extra.startswith("cuda")]
    return all(map(is_installed, [*project["dependencies"], *requirements(project, others)]))


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
