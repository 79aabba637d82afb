"""The loss as the dispatcher sees it, and the loop over a device's tokens that computes it.

    x                         [..., width]
    w, bias                   [width, vocabulary] or its transpose, and [vocabulary]
    labels                    [...], int32
    d_losses, d_log_sum_exp   [...]: the cotangents under which the gradients are taken

Each chunk takes one product for its losses, and one more for each of d_x and d_w.
"""

import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.core.composite import Composite, Device
from pallas_kernels.core.padding import aligned_width, pad_to
from pallas_kernels.core.precision import sum_dtype
from pallas_kernels.core.problem import Arrays, PassName, Specs, describe_operands, is_symbolic
from pallas_kernels.ops.loss import products
from pallas_kernels.ops.loss.products import Accumulation, Logits, weight_labels
from pallas_kernels.ops.loss.softmax import Objective, Softmax, Vocabulary
from pallas_kernels.ops.matmul.problem import MatmulPass, plain_product

_COLUMN_UNIT = 64
"""A vocabulary is padded to whole cache lines once, so that no chunk's product has to."""
_WIDE_COLUMN_UNIT = 8
"""The library, which multiplies wider dtypes, needs only whole sectors."""
_TOKENS_THAT_REPAY_A_COPY, _SHORT_ROW = 1024, 256
_FIRST_WORDS = 64
_FEW_LOGITS = 2**21
"""A card passes over so many in the time of two launches."""
_SYMBOLIC_CHUNKS = 8
_FLOAT16_PEAK = 2.0**8
"""What the largest cotangent is scaled to. Probabilities of 2e-7 stay normal, and z_loss has room above."""
_ABOVE_MEAN, _REACH, _USUAL_EXPONENT = 32.0, 40.0, 30
"""A reference lies so far above a mean logit, and serves if the log-sum-exp is within reach of it.

That takes 58 of bfloat16's 126 binades on either side, and leaves the rest to operands of usual sizes.
"""

type _Sums = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossProblem(Composite):
    operation: ClassVar[str] = "loss"
    passes: ClassVar[type[PassName]] = MatmulPass
    joint_label: ClassVar[str] = "vocabulary"

    pass_name: PassName = MatmulPass.FORWARD
    objective: Objective
    vocabulary_axis: int
    precision: Any
    chunk_size: int | None
    gradients: tuple[str, ...] = ()
    """The inputs whose gradients it gives, or only "logits"."""

    @property
    def outputs(self) -> Specs:
        dtype = sum_dtype(self.inputs["x"].dtype)
        per_token = dict.fromkeys(("losses", "log_sum_exp"), self.inputs["labels"].update(dtype=dtype))
        shapes = {name: x.shape for name, x in self.operands}
        shapes["logits"] = (*shapes["labels"], self.vocabulary)
        return per_token | {f"d_{name}": jax.ShapeDtypeStruct(shapes[name], dtype) for name in self.gradients}

    def axes(self, name: str) -> tuple[str | None, ...]:
        tokens = tuple(f"tokens_{axis}" for axis in range(self.inputs["labels"].ndim))
        matrix = tuple(None if x == "width" else x for x in weight_labels(self.vocabulary_axis))
        by_name: dict[str, tuple[str | None, ...]] = {
            "x": (*tokens, None),
            "w": matrix,
            "bias": ("vocabulary",),
            "logits": (*tokens, "vocabulary"),
        }
        return by_name.get(name.removeprefix("d_"), tokens)

    def needing_only(self, outputs: frozenset[str]) -> Self:
        gradients = tuple(name for name in self.gradients if f"d_{name}" in outputs)
        return self if gradients == self.gradients else dataclasses.replace(self, gradients=gradients)

    @property
    def tokens(self) -> int:
        return math.prod(self.inputs["labels"].shape)

    @property
    def vocabulary(self) -> int:
        return self.inputs["w"].shape[self.vocabulary_axis]

    @property
    def flops(self) -> float:
        return 2.0 * self.tokens * self.inputs["w"].size * (1 + len({"x", "w"} & {*self.gradients}))

    def compose(self, inputs: Arrays, device: Device) -> Arrays:
        if not self.is_symbolic and self.tokens == 0:
            return {name: jnp.zeros(x.shape, x.dtype) for name, x in self.outputs.items()}
        return _Loop(self, inputs, device).run()


def column_unit(problem: LossProblem) -> int:
    """What the vocabulary is padded to a multiple of. That copies w, so it has to be needed or repaid."""
    dtype, vocabulary = problem.inputs["x"].dtype, problem.vocabulary
    if not (problem.vocabulary_axis or problem.gradients):  # No array has rows along the vocabulary.
        return 1
    if problem.is_symbolic or split_tokens(problem, on_cpu=False)[0] > 1:
        return _COLUMN_UNIT if dtype.itemsize == 2 else _WIDE_COLUMN_UNIT
    if dtype.itemsize > 2:
        return 1
    is_repaid = vocabulary % aligned_width(dtype) or problem.tokens >= _TOKENS_THAT_REPAY_A_COPY
    return _COLUMN_UNIT if is_repaid and vocabulary > _SHORT_ROW else aligned_width(dtype)


def split_tokens(problem: LossProblem, on_cpu: bool) -> tuple[int, int]:
    """The number of chunks, and the tokens of each."""
    tokens, limit = problem.tokens, problem.chunk_size
    if problem.is_symbolic:
        if limit is None:
            return _SYMBOLIC_CHUNKS, pl.cdiv(tokens, _SYMBOLIC_CHUNKS)
        return pl.cdiv(tokens, limit), limit
    if limit is None:
        # Each chunk reads and writes all of d_w, which a product of so many tokens hides, but for its power.
        # With a small vocabulary, it takes more of them to hide the launches.
        on_a_card = 4096 if "w" in problem.gradients and tokens >= 4 * 4096 else 2048
        least_tokens, least_logits = (256, 2**21) if on_cpu else (on_a_card, 2**26)
        limit = max(least_tokens, pl.next_power_of_2(least_logits // problem.vocabulary))
    chunks = pl.cdiv(tokens, limit)
    return chunks, pl.cdiv(tokens, chunks)


def stores_exponentials(problem: LossProblem, on_cpu: bool) -> bool:
    """Whether the logits' gradient is a multiple of them in each row, and the dtype has their range.

    They save a pass over the logits, for one over x and several small launches.
    """
    objective, x = problem.objective, problem.inputs["x"]
    has_products = problem.gradients not in ((), ("logits",))
    if objective.soft_cap or objective.label_smoothing or not has_products or x.dtype != jnp.bfloat16:
        return False
    if problem.is_symbolic:
        return True
    is_short = split_tokens(problem, on_cpu)[0] == 1 and problem.tokens * problem.vocabulary <= _FEW_LOGITS
    return 2 * problem.vocabulary >= x.shape[-1] and (on_cpu or not is_short)


class _Loop:
    def __init__(self, problem: LossProblem, inputs: Arrays, device: Device) -> None:
        self.problem, self.inputs, self.device = problem, inputs, device
        self.vocabulary = Vocabulary(problem.vocabulary, device.joint_axes)
        self.on_cpu = device.chip.platform == "cpu"
        self.is_factored = stores_exponentials(problem, self.on_cpu)
        unit = column_unit(problem)
        self.padding = -problem.vocabulary % unit
        self.head = {"rhs": pad_to(inputs["w"], problem.vocabulary_axis, unit)[None]}
        if problem.has("bias"):
            self.head["bias"] = pad_to(inputs["bias"], 0, unit)[None, None]

    def run(self) -> Arrays:
        problem, outputs, dtype = self.problem, self.problem.outputs, self.inputs["x"].dtype
        chunks, size = split_tokens(problem, self.on_cpu)
        rank, scale = problem.inputs["labels"].ndim, self._cotangent_scale()

        def in_chunks(name: str, x: jax.Array) -> jax.Array:
            x = x.reshape(problem.tokens, *x.shape[rank:])
            widths = [(0, chunks * size - problem.tokens), *[(0, 0)] * (x.ndim - 1)]
            x = x * scale if name.startswith("d_") else x
            x = jnp.pad(x, widths, constant_values=-1 if name == "labels" else 0)
            # Chunks are interleaved, so that each spans all devices where XLA has to split the loop itself.
            return x.reshape(size, chunks, *x.shape[1:]).swapaxes(0, 1)

        rows = {name: in_chunks(name, x) for name, x in self.inputs.items() if name not in ("w", "bias")}
        if not is_symbolic(chunks) and chunks == 1:
            sums, results = self._chunk({}, {name: x[0] for name, x in rows.items()})
        else:
            starts = {"d_w": (lax.empty, "rhs"), "d_bias": (jnp.zeros, "bias")}
            sums = {
                name: make(self.head[like].shape, sum_dtype(dtype))
                for name, (make, like) in starts.items()
                if name in outputs
            }
            rows["is_first"] = (jnp.arange(chunks) == 0).astype(jnp.int32)
            sums, stacked = lax.scan(self._chunk, sums, rows)
            results = {
                name: x.swapaxes(0, 1).reshape(chunks * size, *x.shape[2:]) for name, x in stacked.items()
            }
        results = {name: x[: problem.tokens].reshape(outputs[name].shape) for name, x in results.items()}
        for name, x in sums.items():
            shape = outputs[name].shape
            results[name] = lax.slice(x.reshape(x.shape[-len(shape) :]), [0] * len(shape), shape)
        results = {name: x / scale if name.startswith("d_") else x for name, x in results.items()}
        if "d_x" in results:
            results["d_x"] = self.vocabulary.total(results["d_x"])
        return results

    def _cotangent_scale(self) -> jax.Array | float:
        """A power of two that keeps the logits' gradient, or its factors, within the range of 16 bits."""
        dtype = self.problem.inputs["x"].dtype
        if not (self.is_factored or (dtype == jnp.float16 and self.problem.gradients)):
            return 1.0
        cotangents = (x for name, x in self.inputs.items() if name.startswith("d_"))
        if dtype == jnp.float16:  # One token's NaN would leave all unscaled, which only bfloat16 can bear.
            cotangents = (jnp.where(jnp.isfinite(x), x, 0) for x in cotangents)
        sizes = sum(map(abs, cotangents))
        return jnp.ldexp(_FLOAT16_PEAK, -jnp.clip(jnp.frexp(jnp.max(sizes))[1], -100, 100))

    def _chunk(self, sums: _Sums, rows: Arrays) -> tuple[_Sums, dict[str, jax.Array]]:
        problem, x, labels = self.problem, rows["x"], rows["labels"]
        reference = self._reference(x) if self.is_factored else None
        logits = self._logits(x, labels, reference)
        block = products.block_width(x.dtype, problem.vocabulary + self.padding)
        softmax = Softmax(problem.objective, self.vocabulary, logits, labels, block)
        results = {"losses": softmax.losses, "log_sum_exp": softmax.log_sum_exp}
        if not problem.gradients:
            return sums, results
        cotangents = rows["d_losses"], rows.get("d_log_sum_exp", jnp.zeros_like(rows["d_losses"]))
        if "logits" in problem.gradients:
            return sums, results | {"d_logits": softmax.gradient(*cotangents)[:, : problem.vocabulary]}
        is_active = softmax.is_active(*cotangents)
        x = jnp.where(is_active[:, None], x, 0)
        if reference is None:
            d_logits, by_row = softmax.gradient(*cotangents)[None], jnp.ones_like(cotangents[0])
        else:
            found = logits["exponentials"], reference
            found = self._in_range(x, labels, softmax.log_sum_exp, is_active, *found)
            by_row, d_logits = softmax.factored_gradient(*cotangents, *found)
        if "bias" in problem.gradients:
            d_bias = (by_row[:, None] * d_logits[0].astype(by_row.dtype)).sum(0)
            sums = sums | {"d_bias": sums.get("d_bias", 0) + d_bias}
        d_logits = lax.optimization_barrier(d_logits.astype(x.dtype))  # Or each product may compute it.
        if "x" in problem.gradients:
            results["d_x"] = by_row[:, None] * self._x_gradient(d_logits)
        if "w" in problem.gradients:
            x = (by_row[:, None] * x.astype(by_row.dtype)).astype(x.dtype)[None]
            sums = sums | {"d_w": self._w_gradient(x, d_logits, sums.get("d_w"), rows.get("is_first"))}
        return sums, results

    @property
    def _first_words(self) -> jax.Array:
        axis = self.problem.vocabulary_axis
        count = jax.core.min_dim(self.problem.vocabulary, _FIRST_WORDS)
        words = lax.slice_in_dim(self.inputs["w"], 0, count, axis=axis).astype(jnp.float32)
        return words.T if axis else words

    def _reference(self, x: jax.Array) -> jax.Array:
        """A guess at each row's log-sum-exp, from the mean logit of a few words."""
        mean = (x.astype(jnp.float32) * self._first_words.mean(0)[None]).sum(1)
        bias = self.inputs["bias"].max().astype(jnp.float32) if "bias" in self.inputs else 0
        return mean + bias + _ABOVE_MEAN

    def _in_range(
        self,
        x: jax.Array,
        labels: jax.Array,
        log_sum_exp: jax.Array,
        is_active: jax.Array,
        exponentials: jax.Array,
        reference: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """The exponentials and their reference. They are made again if any row's guess was too far off."""
        sizes = abs(x).max(1, initial=0).astype(jnp.float32), abs(self._first_words).max(initial=0)
        x_is_usual, w_is_usual = (abs(jnp.frexp(size)[1]) < _USUAL_EXPONENT for size in sizes)
        is_near = (abs(log_sum_exp - reference) < _REACH) & x_is_usual & w_is_usual
        reference = jnp.where(is_near, reference, jnp.where(is_active, log_sum_exp, jnp.inf))

        def again(_: Any) -> tuple[jax.Array, jax.Array]:
            # An uncounted row is zeros by now, so its first reference no longer suits it.
            logits = self._logits(x, labels, jnp.where(is_active, reference, jnp.inf))
            return jnp.zeros_like(is_near.all()), logits["exponentials"]

        # Unlike a branch, a loop that does not run leaves its operand in place.
        return lax.while_loop(lambda state: state[0], again, (~is_near.all(), exponentials))[1], reference

    def _logits(self, x: jax.Array, labels: jax.Array, reference: jax.Array | None) -> Arrays:
        problem, inputs = self.problem, {"lhs": x[None], "labels": self.vocabulary.own(labels), **self.head}
        inputs |= {} if reference is None else {"reference": reference}
        logits = Logits(
            operands=describe_operands(inputs),
            precision=problem.precision,
            vocabulary_axis=problem.vocabulary_axis,
            padding=self.padding,
            soft_cap=problem.objective.soft_cap,
            keeps_remainders=bool(problem.gradients) and reference is None,
            sums_remainders=bool(problem.objective.label_smoothing),
        )
        return self.device.run(logits, inputs)

    def _x_gradient(self, d_logits: jax.Array) -> jax.Array:
        problem, inputs = self.problem, {"lhs": d_logits, "rhs": self.head["rhs"]}
        labels = ("tokens", "vocabulary"), weight_labels(problem.vocabulary_axis), ("tokens", "width")
        options = {"precision": problem.precision, "pass_name": MatmulPass.LHS_GRADIENT}
        return self.device.run(plain_product(inputs, *labels, **options), inputs)["out"][0]

    def _w_gradient(self, x: jax.Array, d_logits: jax.Array, total: Any, is_first: Any) -> jax.Array:
        precision = self.problem.precision
        inputs = {"lhs": x, "rhs": d_logits} if self.problem.vocabulary_axis else {"lhs": d_logits, "rhs": x}
        if total is None:
            return self.device.run(products.weight_gradient(inputs, precision), inputs)["out"]
        inputs |= {"total": total, "is_first": is_first[None]}
        accumulation = Accumulation(operands=describe_operands(inputs), precision=precision)
        return self.device.run(accumulation, inputs)["out"]
