"""Calls that share a signature but not their kernels, as forward passes do with and without gradients."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_kernels.core import compat
from pallas_kernels.core.kernel import Priority
from pallas_kernels.core.problem import describe_operands
from pallas_kernels.dispatch.primitive import launch
from pallas_kernels.store import folders, lookup
from pallas_kernels.store.results import Choice
from pallas_kernels.tuner import online, program
from tests.support import offline
from tests.support.stored import result
from tests.support.tunable import Blocks, Doubling, Library, Ours, double, spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training(Doubling):
    pass


def train(x):
    return launch(Training(operands=describe_operands({"x": x})), {"x": x})["out"]


@pytest.fixture(autouse=True)
def _library_for_inference_only(fake, monkeypatch):
    def priority(kernel, problem, chip):
        return Priority.ON_REQUEST if isinstance(problem, Training) else Priority.LIBRARY

    monkeypatch.setattr(Ours, "priority", lambda *_: Priority.PORTABLE)
    monkeypatch.setattr(Library, "priority", priority)
    fake.OURS.behave({Blocks(128): 10, Blocks(64): 8})
    fake.LIBRARY.behave({Blocks(1): 3})


def blocks(rows=8):
    """Those of the training call and of the inference call. The library's is 1."""
    return [pk.explain(fn, spec(rows))[0].config["forward"]["block"] for fn in (train, double)]


def statuses(*functions, **options):
    return [each.status for fn in functions for each in pk.tune(fn, spec(8), **options).outcomes]


@pytest.mark.parametrize("is_from_the_release", [False, True])
def test_where_the_library_won_training_gets_the_best_of_the_rest(fake, caplog, is_from_the_release):
    pk.tune(double, spec(8))
    if is_from_the_release:
        folders.user().save([dataclasses.replace(folders.user().results()[0], raced=None)])
    with pk.tuning_mode("online"):
        assert blocks(8) == blocks(7) == [64, 1]
    (outcome,) = pk.tune(train, spec(8)).outcomes
    assert (outcome.status, outcome.winner.microseconds) == ("stored", 8)
    assert (fake.SAMPLED, caplog.records) == ([8], [])


@pytest.mark.parametrize(("library", "inference"), [(3, 1), (20, 64), ("wrong", 64)])
def test_inference_keeps_the_library_until_it_has_raced(fake, caplog, library, inference):
    fake.LIBRARY.behave({Blocks(1): library})
    pk.tune(train, spec(8))
    assert blocks(8) == blocks(7) == [64, 1]
    assert statuses(double, train, double) == ["tuned", "stored", "stored"]
    assert blocks() == [64, inference]
    assert (statuses(train, force=True), blocks()) == (["tuned"], [64, inference])
    assert (len(folders.user().results()), caplog.records) == (1, [])


def test_a_quick_search_for_inference_keeps_the_winner_of_trainings_grid(fake):
    fake.OURS.behave({Blocks(block): 10 + block for block in (7, 6, 5, 4, 2)})
    pk.tune(train, spec(8))
    with pk.tuning_mode("online"):
        assert blocks() == [2, 1]
    assert (fake.SAMPLED, blocks()) == ([8, 8], [2, 1])


def test_calls_with_no_kernel_in_common_do_not_retune_each_other(fake, monkeypatch, caplog):
    monkeypatch.setattr(Ours, "priority", lambda *_: Priority.FALLBACK)
    for _ in range(2):
        monkeypatch.setattr(online, "session", online.Session())
        with pk.tuning_mode("online"):
            assert blocks() == [64, 1]
    assert (statuses(double, force=True), blocks()) == (["tuned"], [64, 1])
    assert (fake.SAMPLED, caplog.records) == ([8] * 3, [])


def test_a_program_with_both_calls_needs_one_search(fake):
    assert statuses(lambda x: (train(x), double(x))) == ["tuned"]
    assert blocks() == [64, 1]


def test_attention_on_an_a100(monkeypatch, caplog):
    monkeypatch.setattr(compat, "has_cudnn", lambda: True)
    x = jax.ShapeDtypeStruct((1, 512, 2, 64), jnp.bfloat16)
    calls = [lambda x: pk.flash_attention(x, x, x), lambda x: jax.vjp(pk.flash_attention, x, x, x)]

    def chosen():
        return [(each.implementation, each.config) for fn in calls for each in pk.explain(fn, x)]

    with offline.pretending("A100"):
        (request,) = program.requests(calls[0], x)
        cudnn, ampere = request.contenders
        config, sizes = lookup.knobs(request.configs(ampere)[1]), request.problem.signature()
        theirs = Choice(kernel=cudnn.name, version=cudnn.version, config={}, microseconds=5)
        ours = Choice(kernel=ampere.name, version=ampere.version, config=config, microseconds=8)
        found = result(1, device_kind=request.chip.kind, operation="attention", signature=sizes)
        for choices, raced in [((theirs, ours), None), ((ours,), (ampere.name,))]:
            folders.user().save([dataclasses.replace(found, choices=choices, raced=raced)])
            assert chosen() == [("cudnn", {"forward": {}}), ("ampere", {"forward": config})]
    assert not caplog.records
