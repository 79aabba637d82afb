"""The shipped tables against today's kernels. If one fails, `tuning/sweep.sh` has to run again."""

from pathlib import Path

import pytest

from pallas_kernels.core.chip import named
from pallas_kernels.dispatch.choice import eligible
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.matmul.workload import Matmul
from pallas_kernels.store import folders, lookup
from pallas_kernels.workloads import files
from tests.support.offline import pretending

TUNING = Path(__file__).parents[2] / "tuning"
WORKLOADS = sorted(TUNING.glob("*.json"))
CARDS = ["NVIDIA H100 80GB HBM3", "NVIDIA H200"]
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _shipped_tables(cache, monkeypatch):
    monkeypatch.setattr(folders, "shipped", folders.Store(folders.TABLES).results)


def test_the_tables_hold_these_cards():
    assert sorted({result.device_kind for result in folders.shipped()}) == CARDS


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda path: path.stem)
def test_every_plain_call_of_a_workload_finds_a_legal_result(workload, card):
    chip = named(card)
    for call in files.read_calls(workload, {"forms": []}):
        for choice in record(call.ours(), call.abstract_inputs()):
            request = lookup.TuningRequest(choice.problem, chip, eligible(choice.problem, chip))
            found = lookup.stored(request, [], reach="exact")
            assert found, request.name
            assert found.source == "the shipped tables"


def operations_by(is_wanted, card):
    calls = files.read_calls(TUNING / "gpt2.json", {"forms": ["loss", "paged"]})
    with pretending(card):
        choices = [choice for call in calls for choice in record(call.ours(), call.abstract_inputs())]
    return {choice.problem.operation for choice in choices if is_wanted(choice.source)}


def test_the_loss_head_and_paged_decoding_have_results():
    tuned = operations_by(lambda source: source == "the shipped tables", "H200")
    assert tuned == {"attention", "cached_attention", "loss", "matmul"}


def test_the_h100_takes_from_the_h200_what_its_own_table_lacks():
    borrowed = operations_by(lambda source: source.endswith("the shipped table of the NVIDIA H200"), "H100")
    assert borrowed == {"cached_attention", "loss", "matmul"}


@pytest.mark.parametrize(("card", "is_kin"), [("H100 NVL", True), ("GH200", True), ("H100 PCIe", False)])
def test_a_table_serves_the_cards_that_have_the_same_cores(card, is_kin):
    chip, call = named(card), Matmul(m=8192, n=14336, k=4096, gated=True, activation="silu")
    (choice,) = record(call.ours(), call.abstract_inputs())
    request = lookup.TuningRequest(choice.problem, chip, eligible(choice.problem, chip))
    assert lookup.stored(request, [], reach="exact") is None
    found = lookup.stored(request, [])
    assert (found is not None and "the shipped table of the NVIDIA H100 80GB HBM3" in found.source) == is_kin
