"""Runs one call of attention with its gradients, and holds it against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.dispatch import registry
from pallas_kernels.dispatch.recording import record
from pallas_kernels.ops.attention import reference, scores
from pallas_kernels.ops.attention.arguments import AttentionCall
from tests.ops.attention import oracle
from tests.support import emulator

ON_GPU = jax.default_backend() == "gpu"
DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks", "scale", "learned")
SMALL_BLOCKS = {name: {"block_q": 64, "block_k": 64} for name in ("forward", "backward")}

_REGISTERED = dict.fromkeys(kernel.implementation for kernel in registry.kernels("attention"))
_RUNS_HERE = [name for name in _REGISTERED if name != ("tpu" if ON_GPU else "cudnn")]
_PALLAS = [name for name in _RUNS_HERE if name not in ("xla", "cudnn")]


def named(implementation, *, slow=False):
    """A parameter for `implementation`, marked with what it needs."""
    marks = [pytest.mark.slow] * slow + [pytest.mark.triton] * (implementation == "triton")
    return pytest.param(implementation, marks=marks)


PALLAS = [named(name) for name in _PALLAS]


def jit(function):
    """Test inputs are small, so on a CPU nearly all the time would go into optimising machine code."""
    return jax.jit(function, compiler_options=None if ON_GPU else {"xla_backend_optimization_level": 0})


def implementations(*, core=False, cudnn=False):
    """Parameters for `implementation`. Two CPU cores have time to interpret only the `core` cases.

    `core` may name the implementations for which the case is one.
    """
    quick = _PALLAS if core is True else core or ()
    names = [name for name in _RUNS_HERE if cudnn or name != "cudnn"]
    return [named(name, slow=name in _PALLAS and name not in quick) for name in names]


def in_turns(names, *, core=True):
    """Parameters for `name` and `implementation`. On a CPU, a GPU's kernels take every other case."""
    on_gpus = set(_PALLAS) - {"tpu"}
    return [
        pytest.param(
            name,
            *each.values,
            marks=[*each.marks, *[pytest.mark.slow] * (each.values[0] in on_gpus and (row + column) % 2)],
        )
        for row, name in enumerate(names)
        for column, each in enumerate(implementations(core=core))
    ]


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def ints(*values):
    return np.int32(values)


def assert_same_bits(results, others):
    for name, result in results.items():
        np.testing.assert_array_equal(np.float64(result), np.float64(others[name]), err_msg=name)
        assert not np.isnan(np.float64(result)).any(), name


def inputs(
    batch=1, queries=40, keys=None, heads=2, kv_heads=None, dim=64, value_dim=None, dtype=jnp.bfloat16
):
    keys, kv_heads = queries if keys is None else keys, kv_heads or heads
    return {
        "query": normal((batch, queries, heads, dim), dtype, 1),
        "key": normal((batch, keys, kv_heads, dim), dtype, 2),
        "value": normal((batch, keys, kv_heads, value_dim or dim), dtype, 3),
    }


class Case:
    """Keyword arguments of `flash_attention`. NumPy arrays are traced, and floating ones differentiated.

    An array "learned" is the last argument of `score_mod`.
    """

    wide_scores = False

    def __init__(self, arguments):
        self.arguments = arguments

    def _split(self):
        arrays = {name: x for name, x in self.arguments.items() if isinstance(x, np.ndarray)}
        static = {name: x for name, x in self.arguments.items() if name not in arrays}
        moving = {name: x for name, x in arrays.items() if name in DIFFERENTIABLE}
        return moving, {name: x for name, x in arrays.items() if name not in moving}, static

    @functools.cached_property
    def cotangents(self):
        query, value = self.arguments["query"], self.arguments["value"]
        d_out = normal((*query.shape[:-1], value.shape[-1]), query.dtype, 4)
        d_lse = normal(query.shape[:-1], np.float64 if query.dtype == np.float64 else np.float32, 5)
        return d_out, d_lse * self.arguments.get("return_residual", False)

    def program(self, implementation, **extra):
        """A function that returns results and gradients by name, and its arguments."""
        moving, fixed, static = self._split()

        def function(moving, fixed, cotangents):
            def attend(moving):
                given = moving | fixed | static | extra
                if (learned := given.pop("learned", None)) is not None:
                    given["score_mod"] = lambda *at: static["score_mod"](*at, learned)
                results = pk.flash_attention(**given, implementation=implementation)
                return results if isinstance(results, tuple) else (results,)

            results, pull_back = jax.vjp(attend, moving)
            (gradients,) = pull_back(tuple(cotangents[: len(results)]))
            return dict(zip(("out", "lse"), results, strict=False)) | gradients

        return function, (moving, fixed, self.cotangents)

    def runner(self, implementation, **extra):
        """Compiles once. The result takes other values for the cotangents and for any of the arrays."""
        if implementation == "xla":  # Or test-sized inputs would be a single block.
            extra.setdefault("config", SMALL_BLOCKS)
        function = jit(self.program(implementation, **extra)[0])

        def run(cotangents=self.cotangents, **changes):
            moving, fixed, _ = Case(self.arguments | changes)._split()
            return jax.tree.map(np.asarray, function(moving, fixed, cotangents))

        return run

    def refusal(self, implementation):
        function, arguments = self.program(implementation)
        try:
            record(function, *arguments)
        except ValueError as error:
            return str(error)
        return None

    @functools.cached_property
    def expected(self):
        """The truth, and what plain attention gives."""
        given = (self.arguments, *self.cotangents, _dropout_factor(self.arguments))
        is_float32 = self.arguments["query"].dtype == np.float32
        is_card = ON_GPU or emulator.chip() is not None
        tensor_float = is_card and is_float32 and self.arguments.get("precision") != "highest"
        return oracle.truth(*given), oracle.plain(
            *given, tensor_float=tensor_float, wide_scores=self.wide_scores
        )

    def check(self, implementation, **extra):
        results = self.runner(implementation, **extra)()
        self.assert_close(results)
        return results

    def assert_close(self, results):
        """At most twice plain attention's error, or three times with a soft cap, plus one rounding."""
        truth, rough = self.expected
        factor = 3 if "logits_soft_cap" in self.arguments else 2
        for name, result in results.items():
            like = {"out": self.cotangents[0], "lse": self.cotangents[1]}.get(name, self.arguments.get(name))
            assert (result.shape, result.dtype) == (like.shape, like.dtype), name
            error, allowed = _error(result, truth[name]), factor * _error(rough[name], truth[name])
            allowed += _rounding_floor(self.arguments["query"].dtype, name, truth[name])
            assert error <= allowed, f"{name} errs by {error:.3g}, over {allowed:.3g}, in {self}"

    def __repr__(self):
        described = {
            n: f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else x for n, x in self.arguments.items()
        }
        return f"Case({described})"


def _error(result, truth):
    result = np.asarray(result, np.float64)
    is_equal = result == truth  # Also where both are -inf.
    return np.abs(np.where(is_equal, 0, result) - np.where(is_equal, 0, truth)).max(initial=0)


def _rounding_floor(dtype, name, truth):
    """Plain attention can be exact by luck, as with one key. Inputs are of unit size."""
    size = max(np.abs(truth[np.isfinite(truth)]).max(initial=0), 1)
    if np.dtype(dtype).itemsize > 2:  # Then the sums' own roundings count, and their order differs.
        return 16 * jnp.finfo(dtype).eps * size
    return float(jnp.finfo(dtype).eps) * size / 2


def _dropout_factor(arguments):
    """The pattern is whatever the package's hash says. Other tests hold the hash to account."""
    if not arguments.get("dropout_rate"):
        return np.float32(1)

    def pattern():
        call = AttentionCall(*(arguments[name] for name in ("query", "key", "value")))
        call.set_scale(None)
        call.set_offset(arguments.get("query_offset"))
        call.set_dropout(arguments["dropout_rate"], arguments["dropout_rng"])
        problem, operands = call.finish()
        whole = reference.Part(operands, jnp.arange(problem.queries), jnp.arange(problem.keys))
        return scores.drop(problem, whole, jnp.ones((1, 1, 1, 1)))

    return np.asarray(jit(pattern)()) / np.float32(1 - arguments["dropout_rate"])
