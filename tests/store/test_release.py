"""A store that release 0.1.0 wrote for an H200 gives the choices that `pk.explain` reported in that release.

No winner in it is the default. Its times are made up.
"""

import json
import pathlib
import shutil

import pytest

from pallas_kernels.core import compat
from pallas_kernels.store import lookup
from tests.store import released_calls

SAMPLES = pathlib.Path(__file__).parent / "samples"
CHOICES = json.loads((SAMPLES / "release-0.1.0-choices.json").read_text(encoding="utf-8"))
LATER_KNOBS = ("scales_weights", "carries_dq")
"""That release had none of these, so they must be off."""


@pytest.mark.parametrize("name", released_calls.CALLS)
def test_a_released_store_gives_the_same_choices(name, cache, monkeypatch, caplog):
    cache.mkdir()
    shutil.copy(SAMPLES / "release-0.1.0-store.json", cache / "nvidia-h200.json")
    monkeypatch.setattr(lookup, "JAX_RELEASE", "0.11")
    monkeypatch.setattr(compat, "has_cudnn", lambda: True)
    choices = released_calls.choices(name)
    for knobs in (knobs for _, config, _ in choices for knobs in config.values()):
        assert not any(knobs.pop(later, False) for later in LATER_KNOBS)
    assert choices == CHOICES[name]
    assert not caplog.records
