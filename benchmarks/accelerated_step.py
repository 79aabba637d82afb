"""Times training steps of models in stock JAX under `pk.accelerate`, and the time that it adds to tracing.

python -m benchmarks.accelerated_step [CASE ...] [--output FILE]
"""

import argparse
import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from rich.console import Console
from rich.table import Table

import pallas_kernels as pk
from benchmarks import figures, training_step
from benchmarks.step_models import Ours, Stock
from pallas_kernels.bench.results import circumstances


class DitBlock(nnx.Module):
    """A diffusion transformer's block, whose norms and residuals a condition modulates."""

    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(width, use_bias=False, use_scale=False, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)
        self.modulation = nnx.Linear(width, 6 * width, rngs=rngs)

    def __call__(self, x: jax.Array, condition: jax.Array) -> jax.Array:
        parts = iter(jnp.split(self.modulation(nnx.silu(condition))[:, None], 6, axis=-1))
        for layer in (self.attention, lambda x: self.down(nnx.gelu(self.up(x)))):
            shift, scale, gate = next(parts), next(parts), next(parts)
            x += gate * layer(self.norm(x) * (1 + scale) + shift)
        return x


@dataclasses.dataclass(frozen=True)
class Contest:
    """Two steps, each from a state and a batch to the next state, the loss and the gradient's norm."""

    accelerated: Any
    baseline: Any
    about: str
    initial_state: Any
    batch: Sequence[Any]

    def arguments(self) -> tuple[Any, ...]:
        return jax.eval_shape(self.initial_state), *self.batch


@dataclasses.dataclass(frozen=True)
class Dit:
    """In float32, against itself."""

    batch: int = 32
    length: int = 1024
    width: int = 1152
    heads: int = 16
    compute_dtype: str | None = None

    def contest(self) -> Contest:
        def block() -> DitBlock:
            return DitBlock(self.width, self.heads, nnx.Rngs(0))

        graph = nnx.graphdef(nnx.eval_shape(block))

        def initial_state() -> Any:
            parameters = nnx.state(block())
            return parameters, training_step.OPTIMIZER.init(parameters)

        def step(transform: Callable, state: Any, x: jax.Array, condition: jax.Array) -> Any:
            def loss_of(parameters: nnx.State) -> jax.Array:
                return optax.squared_error(nnx.merge(graph, parameters)(x, condition), x).mean()

            return training_step.update(transform(loss_of), state)

        transforms = functools.partial(pk.accelerate, compute_dtype=self.compute_dtype), lambda fn: fn
        fast, plain = (jax.jit(functools.partial(step, each), donate_argnums=0) for each in transforms)
        shapes = (self.batch, self.length, self.width), (self.batch, self.width)
        batch = [jax.random.normal(jax.random.key(seed), shape) for seed, shape in enumerate(shapes)]
        return Contest(fast, plain, "itself", jax.jit(initial_state), batch)


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """Against its port to this package."""

    case: training_step.Case

    def contest(self) -> Contest:
        training = training_step.Training(self.case)
        stock = Stock(training_step.stock_attention(self.case), jax.lax.ragged_dot)
        steps = training.step_with(stock, pk.accelerate), training.step_with(Ours())
        return Contest(*steps, "the model ported by hand", jax.jit(training.initial_state), training.batch)


_PORTED = ("llama-3-8b", "llama-3-8b-packed", "gemma-2-9b", "qwen3-30b-a3b")
CASES: dict[str, Dit | LanguageModel] = {
    **{name: LanguageModel(training_step.CASES[name]) for name in _PORTED},
    "dit-xl": Dit(),
    "dit-xl-bf16": Dit(compute_dtype="bfloat16"),
    # Just large enough for everything to be replaced.
    "smallest": Dit(batch=16, length=128, width=768, heads=12),
    "smallest-bf16": Dit(batch=16, length=128, width=768, heads=12, compute_dtype="bfloat16"),
}


def start_compiling(contest: Contest, compilers: ThreadPoolExecutor) -> dict[str, Future]:
    arguments = {"initial_state": (), "baseline": contest.arguments(), "accelerated": contest.arguments()}
    return {
        name: compilers.submit(getattr(contest, name).lower(*each).compile)
        for name, each in arguments.items()
    }


def race(contest: Contest, compiled: dict[str, Future], rounds: int, steps: int) -> dict[str, Any]:
    programs = {name: program.result() for name, program in compiled.items()}
    initial_state = programs.pop("initial_state")
    found, state = {}, None
    for name, program in programs.items():
        del state  # Two sets of weights may not fit.
        state, (loss, norm) = program(initial_state(), *contest.batch)
        found[name] = {"loss": float(loss), "gradient_norm": float(norm), "milliseconds": []}
    for _ in range(rounds):
        for name, program in programs.items():
            state, milliseconds = training_step.time_steps(program, state, contest.batch, steps)
            found[name]["milliseconds"].append(round(milliseconds, 3))
    baseline, accelerated = (statistics.median(each["milliseconds"]) for each in found.values())
    report = pk.explain(contest.accelerated, *contest.arguments())
    return {
        "against": contest.about,
        "replaced": [f"{each.kind}: {each.description}" for each in report.replacements],
        "left": [f"{each.kind}: {each.reason}" for each in report.near_misses],
        "agrees": training_step.agree(*found.values()),
        "ratio": baseline / accelerated,
        **found,
    }


def tracing_seconds(case: training_step.Case, layers: int) -> list[float]:
    """The processor time to trace a step for an H100, without `accelerate` and with it. It needs no GPU."""
    training = training_step.Training(dataclasses.replace(case, layers=layers))
    state, stock = jax.eval_shape(training.initial_state), Stock("xla", jax.lax.ragged_dot)
    h100 = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", num_cores=132, platform="gpu")
    seconds = []
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h100)):
        for transform in (lambda fn: fn, lambda fn: fn, pk.accelerate):  # The first fills JAX's own caches.
            start = time.process_time()
            training.step_with(stock, transform).trace(state, *training.batch)
            seconds.append(time.process_time() - start)
    return seconds[1:]


def _print_tracing() -> None:
    table = Table("Model", "Layers", "Stock, s", "Accelerated, s")
    for name, layers in (("llama-3-8b", 1), *((name, 32) for name in _PORTED), ("llama-3-8b", 64)):
        seconds = tracing_seconds(training_step.CASES[name], layers)
        table.add_row(name, str(layers), *(f"{each:.1f}" for each in seconds))
    table.caption = "The first row includes importing the kernels."
    Console().print(table)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--output", type=Path, help="a JSON file; other cases that it has are kept")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender gets")
    parser.add_argument("--steps", type=int, default=3, help="steps in a turn")
    parser.add_argument("--tracing", action="store_true", help="print the times to trace, and run nothing")
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if options.tracing:
        if options.cases or options.output:
            parser.error("--tracing takes no cases and no --output")
        _print_tracing()
        return 0
    saved, names = figures.read(options.output), options.cases or list(CASES)
    table, agreed = Table("Case", "Against", "Speed", "Replaced", "Left alone"), 0
    contests = {name: CASES[name].contest() for name in names}
    # All compilation ends before any timing starts, since XLA times matmuls on the device as it compiles.
    with ThreadPoolExecutor() as compilers:
        compiled = {name: start_compiling(contest, compilers) for name, contest in contests.items()}
    for name, contest in contests.items():
        try:
            row = race(contest, compiled[name], options.rounds, options.steps) | circumstances(None)
        except jax.errors.JaxRuntimeError as error:  # Such as too little memory. The other cases still count.
            print(f"{name} failed: {error}", file=sys.stderr)
            continue
        agreed += row["agrees"]
        speed = f"{row['ratio']:.2f}x" if row["agrees"] else "results differ"
        table.add_row(name, row["against"], speed, *(str(len(row[key])) for key in ("replaced", "left")))
        if options.output:
            saved.setdefault("cases", {})[name] = row
            figures.write(options.output, saved)
    Console().print(table)
    return 0 if agreed == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
