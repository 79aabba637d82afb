import dataclasses
import functools
import html.parser
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch import checks
from pallas_kernels.store import folders
from pallas_kernels.tuner import program, search, timing
from tests.support.tunable import Blocks, double, spec


def verdicts(report):
    return {(trial.kernel, *trial.config.values()): trial.verdict for trial in report.outcomes[0].trials}


def cost_of_running(fn, rows):
    return float(fn(np.ones((1, rows, 4), np.float32))[1][0])


@pytest.mark.quick
def test_the_winner_is_stored_and_reaches_a_function_that_was_compiled_before(fake):
    jitted = jax.jit(double)
    assert cost_of_running(jitted, 32) == 10
    (outcome,) = pk.tune(jitted, spec(32)).outcomes
    assert (outcome.winner.config, outcome.library.microseconds) == ({"block": 16, "stages": 2}, 20)
    assert cost_of_running(jitted, 32) == 5
    with pk.tuning_mode("off"):
        assert cost_of_running(jitted, 32) == 10


def test_the_report_totals_what_a_step_saves(fake, tmp_path):
    def step(wide, narrow, rare):
        def layer(x, _):
            return double(jax.jit(double)(x)[0])[0], None

        double(narrow)  # Nothing uses its result, so it never runs.
        rare = jax.lax.cond(rare.sum() > 0, lambda x: double(x)[0], lambda x: x, rare)
        return jax.lax.scan(layer, wide, length=50)[0], double(narrow), rare

    report = pk.tune(step, spec(32), spec(8), spec(4))
    assert report.calls == (100, 1, 0)
    # The library takes 20 µs for each. The winners take 5 and 8.
    total = "A step saves 1.51 ms: its 101 tuned calls take 0.508 ms, against the library's 2.02 ms."
    assert f"{total} That leaves out 1 of the 3 problems." in report.summary
    report.save_html(tmp_path / "report.html")
    assert total in html.unescape((tmp_path / "report.html").read_text())


def test_a_stored_problem_is_searched_again_only_if_forced_or_more_widely(fake):
    options = [{"search": "quick"}, {"search": "quick"}, {}, {"search": "quick"}, {}, {"force": True}]
    statuses = [pk.tune(double, spec(32), **each).outcomes[0].status for each in options]
    assert statuses == ["tuned", "stored", "tuned", "stored", "stored", "tuned"]


def test_the_breadths_try_more_and_more_of_the_cost_models_list(fake, monkeypatch):
    monkeypatch.setitem(search.BREADTHS, "grid", 6)
    fake.OURS.behave({Blocks(128, stages): 10 for stages in range(8)})
    (request,) = program.requests(double, spec(8))
    assert [len(search.candidates(request, breadth)) for breadth in search.BREADTHS] == [4 + 1, 6 + 1, 8 + 1]


@pytest.mark.parametrize(
    "is_disturbed",
    [lambda burst, call: burst == 1 and call < 2, lambda burst, call: 5 <= burst < 7],
    ids=["the best one's first calls", "later rounds"],
)
def test_another_user_of_the_device_does_not_decide_the_race(fake, monkeypatch, is_disturbed):
    bursts = itertools.count()

    def record(watch, calls):
        cost, burst = float(watch()._latest["cost"][0]), next(bursts)
        watch.microseconds += [cost * (50 if is_disturbed(burst, call) else 1) for call in range(calls)]

    monkeypatch.setattr(timing, "clock_for", lambda platform: timing.Clock("fake", 0.01, record))
    (outcome,) = pk.tune(double, spec(8)).outcomes
    assert outcome.winner.microseconds == 8


def test_the_checks_are_compiled_ahead_of_the_race(caplog):
    shape = jax.ShapeDtypeStruct((1, 192, 1, 8), jnp.float32)
    (request,) = program.requests(functools.partial(pk.flash_attention, is_causal=True), *[shape] * 3)
    problem, device, key = request.problem, jax.devices()[0], jax.random.key(0)
    outputs = jax.device_put(
        {name: np.zeros(x.shape, x.dtype) for name, x in problem.outputs.items()}, device
    )
    checks.precompile(problem, device)
    with jax.log_compiles():
        assert checks.error(problem, checks.sample(problem, key), outputs) > 1
    assert "XLA compilation" not in caplog.text


def test_fast_candidates_that_are_wrong_are_rejected_with_their_reasons(fake):
    fake.OURS.behave({Blocks(1): "wrong", Blocks(2): "nan", Blocks(3): "does not compile", Blocks(4): 7})
    x = jnp.arange(32.0).reshape(1, 8, 4)
    assert verdicts(pk.tune(double, x)) == {
        ("triton/Ours", 4, 2): "won",
        ("xla/Library", 1, 2): "185.7% slower, dropped after round 1",
        ("triton/Ours", 1, 2): "wrong: its error is 1e+03 times the tolerance",
        ("triton/Ours", 2, 2): "gave NaN",
        ("triton/Ours", 3, 2): "did not compile: NotImplementedError: too much shared memory",
    }
    assert [choice.config["block"] for choice in folders.user().results()[0].choices] == [4, 1]
    np.testing.assert_array_equal(double(x)[0], 2 * np.arange(32.0).reshape(1, 8, 4))


def test_nothing_is_stored_when_every_candidate_fails(fake):
    fake.OURS.behave({Blocks(1): "wrong"})
    fake.LIBRARY.behave({Blocks(1): "nan"})
    report = pk.tune(double, spec(8))
    assert report.outcomes[0].status == "failed"
    assert "gave NaN" in str(report)
    assert not folders.user().results()


def test_the_library_wins_where_it_is_faster_but_a_named_implementation_keeps_its_best(fake):
    fake.LIBRARY.behave({Blocks(1): 3})
    pk.tune(double, spec(8))
    assert cost_of_running(double, 8) == 3
    assert cost_of_running(lambda x: double(x, implementation="triton"), 8) == 8


def test_an_implementation_that_had_one_try_is_searched_when_it_is_named(fake):
    fake.LIBRARY.behave({Blocks(1): 20, Blocks(2): 15})
    pk.tune(double, spec(8))
    reports = [pk.tune(double, spec(8), implementation=name) for name in ("xla", "xla", "triton")]
    found = [(each.status, each.winner.microseconds) for report in reports for each in report.outcomes]
    assert found == [("tuned", 15), ("stored", 15), ("stored", 8)]


def test_a_report_is_brief_and_has_no_exponents(fake):
    report = pk.tune(double, spec(8))
    signature = {"m": 8, "k": 8, "lhs": "int8", "rhs": "int8", "gated": True, "bias": False, "offset": 0}
    fast = dataclasses.replace(report.outcomes[0], signature=signature, flops=1400 * 8e6)
    printed = repr(dataclasses.replace(report, outcomes=(fast,)))
    assert "m=8 k=8 lhs=rhs=int8 gated offset=0 " in printed
    assert " 1,400 " in printed


def test_rounds_are_interleaved_clear_losers_drop_out_and_a_tie_keeps_the_incumbent(fake):
    fake.OURS.behave({Blocks(1): 100, Blocks(2): 99.5, Blocks(3): 115})
    fake.LIBRARY.behave({Blocks(1): 200})
    found = verdicts(pk.tune(double, spec(8)))
    assert (found["triton/Ours", 1, 2], found["triton/Ours", 2, 2]) == ("won", "tied, so the incumbent stays")
    assert fake.TIMED == [100, 99.5, 115, 200, 115, 99.5, 100, 100, 99.5, 99.5, 100, 100, 99.5]


def test_it_finds_each_per_device_problem_once_costliest_first(fake):
    fake.OURS.behave({Blocks(1): 10})
    mesh = jax.make_mesh((1,) if jax.device_count() < 4 else (4,), ("d",), (jax.sharding.AxisType.Auto,))

    def model(small, stacked, wide):
        scanned = jax.lax.scan(lambda x, _: (jax.checkpoint(jax.jit(double))(x)[0], None), small, length=3)
        split = jax.shard_map(double, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
        return scanned, double(small), jax.vmap(double)(stacked), split(wide)

    arguments = (
        spec(2),
        jax.ShapeDtypeStruct((5, 1, 10, 4), "float32"),
        np.ones((mesh.size, 7, 4), np.float32),
    )
    assert [outcome.signature["rows"] for outcome in pk.tune(model, *arguments).outcomes] == [50, 7, 2]
    assert fake.SAMPLED == [50, 7, 2]


def test_a_call_whose_config_is_fixed_is_left_alone(fake):
    report = pk.tune(lambda x: double(x, config={"forward": {"block": 32}}), spec(8))
    assert "Nothing to tune" in str(report)


@pytest.mark.parametrize("options", [{"budget_seconds": -1}, {"budget_seconds": "60"}, {"search": "random"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pk.tune(double, spec(8), **options)


def test_both_passes_of_real_attention_are_tuned(monkeypatch):
    monkeypatch.setitem(search.BREADTHS, "quick", 1)
    x = jax.random.normal(jax.random.key(0), (1, 128, 1, 64), jnp.bfloat16)
    step = jax.grad(lambda x: pk.flash_attention(x, x, x, is_causal=True).astype(jnp.float32).sum())
    report = pk.tune(step, x, search="quick")
    assert {each.pass_name: each.status for each in report.outcomes} == {
        "backward": "tuned",
        "forward": "tuned",
    }
    assert all(trial.microseconds for each in report.outcomes for trial in each.trials)
    assert [call.source for call in pk.explain(step, x)] == ["your tuning results"] * 2


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.attributes, self.text = [], [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text.append(data)


def test_the_page_is_self_contained_and_keeps_text_as_text(fake, tmp_path):
    hostile = '"><script>alert(1)</script>'
    fake.OURS.behave({Blocks(128): 10, Blocks(64): 8, Blocks(64, hostile): 16, Blocks(32): "nan"})
    pk.tune(double, spec(8)).save_html(tmp_path / "new" / "report.html")
    page = Tags((tmp_path / "new" / "report.html").read_text(encoding="utf-8"))
    assert {"svg", "circle", "caption"} <= set(page.names)
    assert not {"script", "link", "img"} & set(page.names)
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    assert {hostile, "100%", "80%", "50%", "rejected", "gave NaN", "2.50"} <= {x.strip() for x in page.text}


def test_an_abstract_module_can_be_the_function(fake):
    module = jax.tree_util.Partial(lambda weights, x: double(x + weights[:1]), spec(8))
    assert [each.status for each in pk.tune(module, spec(8)).outcomes] == ["tuned"]
    assert [call.source for call in pk.explain(module, spec(8))] == ["your tuning results"]


@pytest.mark.parametrize("inspector", [pk.tune, pk.explain, pk.preflight])
def test_a_result_in_place_of_the_function_is_named(inspector):
    with pytest.raises(TypeError, match="fn must be a function"):
        inspector(np.ones(2))
