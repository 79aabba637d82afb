"""The derivative, written once as a linear map from the inputs' tangents to the outputs'.

JAX transposes it into the usual backward pass of five products per block. So forward mode, second
derivatives and the gradients of whatever a `score_mod` closes over need no code of their own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import scores
from pallas_kernels.ops.attention.backward import centres_keys, key_centre, whole_output
from pallas_kernels.ops.attention.problem import MAIN_OPERANDS, NO_WEIGHTS, AttentionProblem
from pallas_kernels.ops.attention.xla.tiling import Block, Config, Tiling, add_at, take

type Sums = tuple[jax.Array, jax.Array]
"""So far: the tangents of each row's log-sum-exp, and of its weighted values before normalising."""

# Recomputing is what keeps memory linear. Inside a loop, XLA cannot merge the two copies anyway.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def backward(problem: AttentionProblem, config: Config, inputs: Arrays) -> dict[str, jax.Array]:
    """It transposes block by block. The transpose of `push_forward` would pass over the empty ones too."""
    forward = problem.forward_pass()
    tiling = Tiling(forward, config, {name: inputs[name] for name in (*forward.inputs, *forward.outputs)})
    cut, (counts, column) = _cut_known(tiling), tiling.visits()
    d_log_sum = inputs.get("d_log_sum", jnp.zeros_like(inputs["log_sum"]))
    cotangents = tiling.cut({"out": inputs["d_out"], "log_sum": d_log_sum})

    def add_row(number: jax.Array, sums: Arrays) -> Arrays:
        row, like = _Row(tiling, cut, number), take(sums, 0, 0)
        of_row = {name: x for name, x in like.items() if name in ("query", "sinks")}
        d_sums, parts = jax.linear_transpose(row.finish, row.nothing(), of_row)(take(cotangents, number, 0))

        def add_block(visit: jax.Array, sums: Arrays) -> Arrays:
            at = column(number, visit)
            return add_at(
                sums, number, at, *jax.linear_transpose(functools.partial(row.terms, at), like)(d_sums)
            )

        return lax.fori_loop(0, counts[number], add_block, add_at(sums, number, 0, parts))

    moving = {name: inputs[name] for name in (*MAIN_OPERANDS, *problem.auxiliary_gradients)}
    zeros = _cut_tangents(tiling, jax.tree.map(jnp.zeros_like, moving))
    sums = lax.fori_loop(jnp.int32(0), jnp.int32(tiling.rows), add_row, zeros)
    (gradients,) = jax.linear_transpose(functools.partial(_cut_tangents, tiling), moving)(sums)
    return {f"d_{name}": x for name, x in gradients.items()}


def push_forward(problem: AttentionProblem, config: Config, known: Arrays, tangents: Arrays) -> Arrays:
    """The tangents of `out` and `log_sum`, given those of some inputs. `known` has inputs and outputs."""
    tiling = Tiling(problem, config, known)
    of_row = functools.partial(_of_row, tiling, _cut_known(tiling), tiling.live_blocks())
    _, by_row = _scan(of_row, None, _cut_tangents(tiling, tangents), tiling.rows)
    return tiling.join(by_row)


def _cut_known(tiling: Tiling) -> Arrays:
    cut = tiling.cut(tiling.inputs)
    if centres_keys(tiling.problem):
        cut["key_centre"] = key_centre(tiling.problem, lax.stop_gradient(tiling.inputs))[
            None, None, :, :, None
        ]
    return cut


def _cut_tangents(tiling: Tiling, tangents: Arrays) -> Arrays:
    return tiling.cut({name: _widened(tiling, x) for name, x in tangents.items()})


def _widened(tiling: Tiling, x: jax.Array) -> jax.Array:
    return x if x.dtype == jnp.float64 else x.astype(tiling.dtype)


def _scan(step: Callable[..., Any], first: Any, tangents: Arrays, count: int) -> Any:
    """Steps along the first axis of cut tangents.

    They are scanned over, not indexed: the transpose of an index would add up a whole array at each step.
    """
    shared = {name: x[0] for name, x in tangents.items() if x.shape[0] == 1}
    scanned = {name: x for name, x in tangents.items() if name not in shared}
    body = _recomputed(lambda carry, own: step(carry, own[0], shared | own[1]))
    return lax.scan(body, first, (lax.iota(jnp.int32, count), scanned))


def _of_row(
    tiling: Tiling, cut: Arrays, is_live: jax.Array, _: None, number: jax.Array, tangents: Arrays
) -> tuple[None, Arrays]:
    row = _Row(tiling, cut, number)

    def step(sums: Sums, column: jax.Array, tangents: Arrays) -> tuple[Sums, None]:
        add = _recomputed(lambda sums: jax.tree.map(jnp.add, sums, row.terms(column, tangents)))
        return lax.cond(is_live[number, column], add, lambda sums: sums, sums), None

    sums, _ = _scan(step, row.nothing(), tangents, tiling.columns)
    return None, row.finish(sums, {name: x[0] for name, x in tangents.items()})


class _Row:
    """The linear maps of one row of blocks."""

    def __init__(self, tiling: Tiling, cut: Arrays, number: jax.Array) -> None:
        self._tiling, self._cut, self._number = tiling, cut, number
        problem, self._tile = tiling.problem, tiling.block(cut, number, 0)
        log_sum = self._tile.read("log_sum")
        length = self._tile.read("query_lengths") if problem.has("query_lengths") else problem.queries
        self._has_weights = (log_sum != NO_WEIGHTS) & (self._tile.query_index() < length)
        self._log2_sum = jnp.where(self._has_weights, log_sum, -NO_WEIGHTS / 2) * scores.LOG2_E

    def nothing(self) -> Sums:
        return self._tiling.per_row(1), self._tiling.per_row(self._tiling.problem.value_dim)

    def terms(self, column: jax.Array, tangents: Arrays) -> Sums:
        return _terms(
            self._tiling, self._tiling.block(self._cut, self._number, column), self._weights, tangents
        )

    def finish(self, sums: Sums, tangents: Arrays) -> Arrays:
        (of_log_sum, of_weighted), tiling, tile = sums, self._tiling, self._tile
        problem = tiling.problem
        if "sinks" in tangents:
            sinks = scores.of_sinks(problem, tile.read("sinks").astype(tiling.dtype))
            of_log_sum += self._weights(sinks) * tangents["sinks"]
        of_out = of_weighted - of_log_sum * whole_output(tile.arrays)
        if problem.dtype == jnp.float32 and "out_error" in tile.arrays:
            # Those two terms nearly cancel, so in the transpose both must see the cotangent rounded alike.
            of_out = tiling.as_multiplied(of_out)
        if "key_centre" in tile.arrays and "query" in tangents:  # It moves all of a row's scores alike.
            scale = tile.read("scale") if problem.scale is None else problem.scale
            of_log_sum += tiling.dots(tangents["query"], tile.read("key_centre")) * scale
        # Transposed, these two stop whatever the cotangents hold in rows without weights.
        of_out, of_log_sum = (jnp.where(self._has_weights, x, 0) for x in (of_out, of_log_sum))
        return {"out": of_out.astype(problem.dtype), "log_sum": of_log_sum}

    def _weights(self, values: jax.Array) -> jax.Array:
        return scores.probabilities(self._tiling.problem, values - self._tile.read("row_max"), self._log2_sum)


def _terms(tiling: Tiling, block: Block, softmax: Callable[[jax.Array], jax.Array], tangents: Arrays) -> Sums:
    problem = tiling.problem
    query, key, value = map(block.read, MAIN_OPERANDS)
    primals, of_primals = {"dots": tiling.dots_again(query, key)}, {}
    centred = (
        key.astype(tiling.dtype) - block.read("key_centre").astype(tiling.dtype)
        if "key_centre" in block.arrays
        else key
    )
    of_dots = [tiling.dots(tangents["query"], centred)] if "query" in tangents else []
    of_dots += [tiling.dots(query, tangents["key"])] if "key" in tangents else []
    of_primals["dots"] = functools.reduce(jnp.add, of_dots) if of_dots else jnp.zeros_like(primals["dots"])
    for name in sorted(tangents.keys() - {*MAIN_OPERANDS, "sinks"}):
        primals[name], of_primals[name] = _widened(tiling, block.read(name)), tangents[name]

    def to_scores(problem: AttentionProblem, block: Block, primals: Arrays) -> jax.Array:
        dtypes = {name: spec.dtype for name, spec in problem.operands}
        narrowed = (name for name, x in primals.items() if name not in ("dots", "bias") and x.ndim <= 4)
        auxiliaries = {name: primals[name].astype(dtypes[name]) for name in narrowed}
        changed = dataclasses.replace(block, arrays={**block.arrays, **primals, **auxiliaries})
        return scores.from_dots(problem, changed, primals["dots"], partial=True).values

    weights = softmax(to_scores(problem, block, primals))
    if problem.score_mod:
        primals, of_primals = _only_where(weights != 0, primals, of_primals)
        problem = dataclasses.replace(problem, score_mod=problem.score_mod.gated("has_weight"))
        block = dataclasses.replace(block, arrays={**block.arrays, "has_weight": weights != 0})
    _, of_scores = jax.jvp(functools.partial(to_scores, problem, block), (primals,), (of_primals,))
    of_weights = weights * (of_scores * scores.unit(problem))

    of_weighted = tiling.weigh(scores.after_dropout(problem, block, of_weights), value)
    if "value" in tangents:
        of_weighted += tiling.weigh(scores.after_dropout(problem, block, weights), tangents["value"])
    return of_weights.sum(-1, keepdims=True), of_weighted


def _only_where(
    counts: jax.Array, primals: Arrays, tangents: Arrays
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A `score_mod` may have a NaN slope at a hidden score. This keeps it out of the gradients."""
    primals, tangents = dict(primals), dict(tangents)
    for name, x in primals.items():
        if x.ndim == counts.ndim:  # A table is left to `Mod.gated`.
            primals[name] = jnp.broadcast_to(x, counts.shape)
            tangents[name] = jnp.where(counts, tangents[name], 0)
    return primals, tangents
