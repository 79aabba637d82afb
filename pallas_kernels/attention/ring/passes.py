"""The two passes around the ring. Keys and values travel; queries and their results stay.

Each step starts to send the keys on before it runs its kernels, and nothing in the step waits for their
arrival, so the transfer overlaps the computation. The backward pass goes round again and keeps no visitor.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention import gradients
from pallas_kernels.attention.problem import AttentionProblem
from pallas_kernels.attention.ring import parcel
from pallas_kernels.attention.ring.schedule import Meeting, Phase, Ring
from pallas_kernels.dispatch.checkpoint import keepable
from pallas_kernels.dispatch.choice import PLAIN_JAX
from pallas_kernels.dispatch.interface import Arrays
from pallas_kernels.dispatch.primitive import launch
from pallas_kernels.dispatch.reverse_only import reverse_only
from pallas_kernels.dispatch.sharding import like

_TRAVELLING = ("key", "value", "key_segments")
_TOKEN_AXIS = {"query_segments": 2, "key_segments": 3, "log_sum": 2, "d_log_sum": 2}
"""It is 1 for all others."""


@dataclasses.dataclass(frozen=True, eq=False)
class RingCall:
    problem: AttentionProblem
    """The options, on one device's operands."""
    ring: Ring
    axis_name: Any
    implementation: str | None
    config: Any

    def send(self, arrays: Arrays, hop: int) -> Arrays:
        devices = self.ring.devices
        if hop % devices == 0:
            return arrays
        pairs = [(source, (source + hop) % devices) for source in range(devices)]
        transfer = functools.partial(lax.ppermute, axis_name=self.axis_name, perm=pairs)
        # JAX cannot differentiate through the bit casts of a parcel.
        return transfer(arrays) if self.implementation == PLAIN_JAX else parcel.as_one(transfer, arrays)

    def chunk(self, arrays: Arrays, index: jax.Array) -> dict[str, jax.Array]:
        def cut(x: jax.Array, axis: int) -> jax.Array:
            size = x.shape[axis] // self.ring.chunks
            return lax.dynamic_slice_in_dim(x, index * size, size, axis)

        return {name: cut(x, _TOKEN_AXIS.get(name, 1)) for name, x in arrays.items()}

    def go_round[T](self, step: Callable[[Phase, T, jax.Array], T], state: T) -> T:
        """Calls `step(phase, state, this device's row of the phase's table)` for each step."""

        def loop_body(phase: Phase, state: T, row: jax.Array) -> tuple[T, None]:
            return step(phase, state, row), None

        for phase in self.ring.phases():
            rows = lax.dynamic_index_in_dim(
                jnp.asarray(phase.table), lax.axis_index(self.axis_name), 1, False
            )
            state, _ = lax.scan(functools.partial(loop_body, phase), state, rows)
        return state

    def meetings(
        self, phase: Phase, row: jax.Array, home: Arrays, visitor: Arrays
    ) -> Iterator[tuple[AttentionProblem, dict[str, jax.Array], jax.Array, jax.Array]]:
        """Each kernel call of a step: its problem, its inputs, and its query and key chunks."""
        for meeting, (query_chunk, key_chunk, offset) in zip(phase.meetings, row, strict=True):
            inputs = self.chunk(home, query_chunk) | self.chunk(visitor, key_chunk)
            if meeting.offset is None:
                inputs["query_offset"] = jnp.broadcast_to(offset, (self.problem.batch, 1, 1, 1))
            yield self._problem_of(meeting).with_operands(inputs), inputs, query_chunk, key_chunk

    def _problem_of(self, meeting: Meeting) -> AttentionProblem:
        problem = dataclasses.replace(self.problem, offset=meeting.offset or 0, keeps_statistics=True)
        return problem if meeting.is_masked else dataclasses.replace(problem, before=None, after=None)


def attend(call: RingCall, inputs: Arrays) -> Arrays:
    """`out` and `log_sum` of this device's queries."""
    if call.implementation == PLAIN_JAX:
        return _forward(call, inputs)  # JAX differentiates it in any mode, and keeps every visitor to do so.
    return _attend(call, reverse_only(inputs, "ring attention"))


def _forward(call: RingCall, inputs: Arrays) -> Arrays:
    home, visitor = _home_and_visitor(inputs)
    wide = call.problem.score_dtype
    rows = jnp.zeros_like(inputs["query"][..., 0], wide)
    results: Arrays = {
        "out": jnp.repeat(rows[..., None], call.problem.value_dim, axis=-1),
        # A sink is a key without a value that has been seen already.
        "log_sum": rows.swapaxes(1, 2) + (inputs["sinks"][..., 0] if "sinks" in inputs else -jnp.inf),
    }

    def step(phase: Phase, state: tuple[Arrays, Arrays], row: jax.Array) -> tuple[Arrays, Arrays]:
        visitor, results = state
        arriving = call.send(visitor, phase.hop_out)
        for problem, operands, query_chunk, _ in call.meetings(phase, row, home, visitor):
            if call.implementation == PLAIN_JAX:
                out, log_sum = gradients.attend(problem, operands, PLAIN_JAX, call.config)
                part: Any = {"out": out, "log_sum": log_sum}
            else:
                part = launch(problem, operands, implementation=call.implementation, config=call.config)
            results = _put(results, _merge(call.chunk(results, query_chunk), part), query_chunk)
        return arriving, results

    _, merged = call.go_round(step, (visitor, results))
    return {"out": merged["out"].astype(call.problem.dtype), "log_sum": merged["log_sum"]}


def _merge(total: Arrays, part: Arrays) -> Arrays:
    """Weighs two results by their shares of the softmax. Rows that have seen no key stay zero and -inf."""
    largest = lax.stop_gradient(jnp.maximum(total["log_sum"], part["log_sum"]))
    is_empty = largest == -jnp.inf
    shift = jnp.where(is_empty, 0, largest)
    weights = [jnp.exp(each["log_sum"] - shift) for each in (total, part)]
    both = jnp.where(is_empty, 1, weights[0] + weights[1])
    old, new = ((weight / both).swapaxes(1, 2)[..., None] for weight in weights)
    return {
        "out": old * total["out"] + new * part["out"].astype(new.dtype),
        "log_sum": jnp.where(is_empty, -jnp.inf, shift + jnp.log(both)),
    }


def _forward_and_keep(call: RingCall, inputs: Arrays) -> tuple[Arrays, Arrays]:
    results = keepable(_forward(call, inputs), "attention")
    return results, {**inputs, **results}


def _backward(call: RingCall, kept: Arrays, cotangents: Arrays) -> tuple[dict[str, jax.Array | None]]:
    """With the whole row's `out` and `log_sum`, each meeting's backward kernel gives its true share."""
    home, visitor = _home_and_visitor(kept)
    home["d_out"] = cotangents["out"]
    if call.problem.keeps_statistics:
        home["d_log_sum"] = cotangents["log_sum"]

    def zeros(*names: str) -> Arrays:
        return {f"d_{name}": jnp.zeros_like(kept[name], call.problem.score_dtype) for name in names}

    def add(sums: Arrays, part: Arrays, index: jax.Array) -> Arrays:
        chunk = call.chunk(sums, index)
        return _put(sums, {name: x + part[name].astype(x.dtype) for name, x in chunk.items()}, index)

    def step(
        phase: Phase, state: tuple[Arrays, Arrays, Arrays], row: jax.Array
    ) -> tuple[Arrays, Arrays, Arrays]:
        visitor, of_home, of_visitor = state
        arriving: Arrays
        if phase.hop_in == phase.hop_out:
            both = call.send({**visitor, **of_visitor}, phase.hop_in)
            arriving, of_visitor = ({name: both[name] for name in names} for names in (visitor, of_visitor))
        else:
            arriving, of_visitor = call.send(visitor, phase.hop_out), call.send(of_visitor, phase.hop_in)
        for problem, operands, query_chunk, key_chunk in call.meetings(phase, row, home, visitor):
            problem = problem.backward_pass().with_operands(operands)
            part = launch(problem, operands, implementation=call.implementation, config=call.config)
            of_home, of_visitor = add(of_home, part, query_chunk), add(of_visitor, part, key_chunk)
        return arriving, of_home, of_visitor

    _, of_home, of_visitor = call.go_round(step, (visitor, zeros("query"), zeros("key", "value")))
    travelled = sum(phase.hop_in * len(phase.table) for phase in call.ring.phases())
    sums = {name: x.astype(call.problem.dtype) for name, x in {**of_home, **of_visitor}.items()}
    sums |= call.send({name: sums[name] for name in of_visitor}, -travelled)
    if "sinks" in kept:
        sums["d_sinks"] = like(_sink_gradient(kept, cotangents), kept["sinks"])
    return ({name: sums.get(f"d_{name}") for name in call.problem.inputs},)


def _sink_gradient(kept: Arrays, cotangents: Arrays) -> jax.Array:
    log_sum = kept["log_sum"]
    share = jnp.where(log_sum == -jnp.inf, 0, jnp.exp(kept["sinks"][..., 0] - log_sum))
    through_out = (kept["out"].astype(share.dtype) * cotangents["out"].astype(share.dtype)).sum(-1)
    per_row = share * (cotangents["log_sum"] - through_out.swapaxes(1, 2))
    return per_row.sum((0, 2), keepdims=True)[..., None]


def _home_and_visitor(arrays: Arrays) -> tuple[dict[str, jax.Array], Arrays]:
    home = {name: x for name, x in arrays.items() if name not in (*_TRAVELLING, "sinks")}
    return home, {name: x for name, x in arrays.items() if name in _TRAVELLING}


def _put(arrays: Arrays, chunks: Arrays, index: jax.Array) -> Arrays:
    def put(name: str) -> jax.Array:
        axis = _TOKEN_AXIS.get(name, 1)
        return lax.dynamic_update_slice_in_dim(
            arrays[name], chunks[name], index * chunks[name].shape[axis], axis
        )

    return {name: put(name) for name in arrays}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(call: RingCall, inputs: Arrays) -> Arrays:
    return _forward(call, inputs)


_attend.defvjp(_forward_and_keep, _backward)
