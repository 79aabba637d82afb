import types

import jax
import pytest

from pallas_kernels.hardware.chip import CPU, H100, KIB, KNOWN_CHIPS, describe, named


def device(kind, platform="gpu", **reported):
    return types.SimpleNamespace(device_kind=kind, platform=platform, **reported)


@pytest.mark.parametrize(("name", "chip"), KNOWN_CHIPS.items(), ids=KNOWN_CHIPS)
def test_a_known_chip_is_found_by_either_name_and_from_its_device(name, chip):
    platform = "gpu" if chip.platform in ("cuda", "rocm") else chip.platform
    assert named(name) == named(chip.kind.lower()) == describe(device(chip.kind, platform)) == chip


@pytest.mark.parametrize(
    ("kind", "architecture", "scratch"),
    [
        ("NVIDIA A100-PCIE-40GB", "sm_80", 163),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm_120", 99),
        ("gfx942", "gfx942", 64),
        ("NVIDIA L400", "", 48),
        ("AMD Radeon Future", "", 48),
    ],
)
def test_variants_and_strangers_keep_their_own_kind(kind, architecture, scratch):
    chip = describe(device(kind))
    assert (chip.kind, chip.architecture, chip.scratch_bytes) == (kind, architecture, scratch * KIB)
    assert chip.platform == ("cuda" if "NVIDIA" in kind else "rocm")


def test_what_a_device_reports_overrides_the_table():
    partition = describe(device(f"{H100.kind} MIG 3g.40gb", core_count=60, compute_capability="9.0"))
    assert (partition.cores, partition.architecture) == (60, "sm_90")
    stranger = describe(device("NVIDIA H800", compute_capability="9.0"))
    assert (stranger.architecture, stranger.scratch_bytes) == ("sm_90", H100.scratch_bytes)
    assert describe(jax.devices("cpu")[0]) == CPU


def test_short_names():
    assert named("v5e").kind == "TPU v5 lite"
    assert named("sm_89").kind == "NVIDIA L4"
    with pytest.raises(ValueError, match=r"Unknown chip 'H10'.*H100"):
        named("H10")


@pytest.mark.gpu
def test_the_real_card_is_recognised():
    chip = describe(jax.devices()[0])
    assert chip.architecture and chip.cores == jax.devices()[0].core_count
