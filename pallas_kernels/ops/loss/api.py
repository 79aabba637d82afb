"""`pk.linear_cross_entropy`."""

import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.core.precision import (
    FLOAT8_ALGORITHMS,
    canonical_precision,
    checked_compute_dtype,
    sum_dtype,
)
from pallas_kernels.core.problem import Arrays, broadcasts, describe_operands
from pallas_kernels.core.quantized import Quantized
from pallas_kernels.dispatch import sharding
from pallas_kernels.dispatch.primitive import launch
from pallas_kernels.dispatch.reverse_only import reverse_only
from pallas_kernels.ops.loss.gradients import Head, cross_entropy, over_tokens
from pallas_kernels.ops.loss.problem import LossProblem
from pallas_kernels.ops.loss.softmax import Objective


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    bias: ArrayLike | None = None,
    vocabulary_axis: int = 1,
    logits_soft_cap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    return_residual: bool = False,
    chunk_size: int | None = None,
    precision: lax.PrecisionLike = None,
    compute_dtype: DTypeLike | None = None,
    implementation: str | None = None,
    config: Mapping[str, Mapping[str, Any]] | None = None,
) -> Any:
    """The softmax cross-entropy of the logits `x @ w + bias`, which exist only for a chunk of tokens.

    A token's float32 loss is `lse - logit[label] + z_loss * lse**2`, times its weight.

    Args:
        x: [..., width].
        w: [width, vocabulary], or with `vocabulary_axis=0` a tied embedding [vocabulary, width].
        labels: [...] integers. A negative one is not counted, and one past the vocabulary gives NaN.
        weights: [...], or a shape that broadcasts to it.
        reduction: "sum", "none", or "mean", which divides by the counted weights and is 0 without any.
        bias: [vocabulary].
        vocabulary_axis: of w, 0 or 1.
        logits_soft_cap: a logit becomes `cap * tanh(logit / cap)`, after the bias.
        z_loss: the weight of the squared log-sum-exp.
        label_smoothing: the share of the target that is spread evenly over the vocabulary.
        return_residual: also return each token's log-sum-exp, which is differentiable.
        chunk_size: the most tokens whose logits a device holds at once. Fewer save memory, and cost time.
        precision: as in `matmul`.
        compute_dtype: x and w are rounded to it inside the call. Their gradients keep their dtypes.
        implementation: as in `matmul`.
        config: as in `matmul`, whose three passes it has.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    if chunk_size is not None and not (_is_integer(chunk_size) and chunk_size > 0):
        raise ValueError(f"chunk_size must be None or a positive int, got {chunk_size!r}.")
    if not (_is_integer(vocabulary_axis) and -2 <= vocabulary_axis < 2):
        raise ValueError(f"vocabulary_axis must be 0 or 1, got {vocabulary_axis!r}.")
    if (precision := canonical_precision(precision)) in FLOAT8_ALGORITHMS:
        raise ValueError(f"precision={precision} needs FP8 operands, which the loss does not take.")
    vocabulary_axis = int(vocabulary_axis) % 2
    inputs = _checked_inputs(x, w, labels, bias, vocabulary_axis)
    objective = _checked_objective(logits_soft_cap, z_loss, label_smoothing)
    problem = describe(inputs, objective, vocabulary_axis, precision, compute_dtype, chunk_size)
    counted = counted_weights(weights, inputs["labels"], problem.outputs["losses"].dtype)
    if reduction != "none":
        inputs["weights"] = counted
    results = apply(problem, inputs, bool(return_residual), implementation=implementation, config=config)

    loss = results["loss"]
    if reduction == "none":
        loss *= sharding.to_meet(counted, loss)
    elif reduction == "mean":
        counted = over_tokens(counted)
        loss /= jnp.where((counted != 0).any(), counted.sum(), 1)
    return (loss, results["log_sum_exp"]) if return_residual else loss


def describe(
    inputs: Arrays,
    objective: Objective,
    vocabulary_axis: int,
    precision: Any,
    compute_dtype: DTypeLike | None,
    chunk_size: int | None = None,
) -> LossProblem:
    """For x, w, the labels and any bias."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = checked_compute_dtype(compute_dtype, takes_float8=False)
        dtype = jnp.result_type(inputs["x"], inputs["w"]) if dtype is None else dtype
    rounded = {name: jax.ShapeDtypeStruct(inputs[name].shape, dtype) for name in ("x", "w")}
    if "bias" in inputs and inputs["bias"].dtype == jnp.float64:  # It is added to sums of this dtype.
        rounded["bias"] = jax.ShapeDtypeStruct(inputs["bias"].shape, sum_dtype(dtype))
    return LossProblem(
        operands=describe_operands({**inputs, **rounded}),
        objective=objective,
        vocabulary_axis=vocabulary_axis,
        precision=precision,
        chunk_size=chunk_size and int(chunk_size),
    )


def apply(problem: LossProblem, inputs: Arrays, returns_log_sum_exp: bool = False, **choice: Any) -> Arrays:
    """As `cross_entropy`. The `choice` is the user's `implementation` and `config`."""
    aligned = reverse_only(sharding.align(problem.with_operands(inputs), inputs), "loss")
    return cross_entropy(Head(problem, functools.partial(launch, **choice), returns_log_sum_exp), aligned)


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _floats(name: str, x: ArrayLike) -> jax.Array:
    if isinstance(x, Quantized):
        raise TypeError(f"{name} cannot be Quantized. Pass its .dequantize() instead.")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize < 2:
        raise TypeError(f"{name} must hold real floats of 16 bits or more, not {x.dtype}.")
    return x


def _checked_inputs(
    x: ArrayLike, w: ArrayLike, labels: ArrayLike, bias: ArrayLike | None, vocabulary_axis: int
) -> dict[str, jax.Array]:
    x, w, labels = _floats("x", x), _floats("w", w), jnp.asarray(labels)
    if x.ndim == 0 or w.ndim != 2:
        raise ValueError(
            f"x must be [..., width] and w a matrix, but their shapes are {x.shape} and {w.shape}."
        )
    vocabulary = w.shape[vocabulary_axis]
    if w.shape[1 - vocabulary_axis] != x.shape[-1]:
        advice = f" Pass vocabulary_axis={1 - vocabulary_axis} for that layout." * (vocabulary == x.shape[-1])
        raise ValueError(
            f"The width of x {x.shape} is not axis {1 - vocabulary_axis} of w {w.shape}.{advice}"
        )
    if vocabulary == 0:
        raise ValueError(f"w {w.shape} has an empty vocabulary.")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, one for each token, not {labels.dtype}.")
    if labels.shape != x.shape[:-1]:
        raise ValueError(f"labels have shape {labels.shape}, but x {x.shape} has the tokens {x.shape[:-1]}.")
    if jnp.iinfo(labels.dtype).max > (largest := jnp.iinfo(jnp.int32).max):  # A cast must not wrap around.
        labels = jnp.clip(labels, max(jnp.iinfo(labels.dtype).min, -1), largest)
    inputs = {"x": x, "w": w, "labels": labels.astype(jnp.int32)}
    if bias is not None:
        inputs["bias"] = _floats("bias", bias)
        if inputs["bias"].shape != (vocabulary,):
            raise ValueError(f"bias has shape {inputs['bias'].shape}, but the vocabulary is {vocabulary}.")
    return inputs


def _checked_objective(soft_cap: Any, z_loss: Any, smoothing: Any) -> Objective:
    def number(name: str, value: Any, highest: float, bounds: str) -> float:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} must be a Python number, not a traced value.")
        if not isinstance(value, str) and (not hasattr(value, "__float__") or np.size(value) != 1):
            raise TypeError(f"{name} must be one number {bounds}, got {value!r}.")
        if isinstance(value, bool | str) or not 0 <= float(value) <= highest or math.isinf(value):
            raise ValueError(f"{name} must be a finite number {bounds}, got {value!r}.")
        return float(value)

    cap = None if soft_cap is None else number("logits_soft_cap", soft_cap, math.inf, "above 0")
    if cap == 0:
        raise ValueError("logits_soft_cap must be above 0. Pass None for no cap.")
    return Objective(
        soft_cap=cap,
        z_loss=number("z_loss", z_loss, math.inf, "of at least 0"),
        label_smoothing=number("label_smoothing", smoothing, 1, "from 0 to 1"),
    )


def counted_weights(weights: ArrayLike | None, labels: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Zero for a token that is not counted."""
    if weights is None:
        return (labels >= 0).astype(dtype)
    weights = jnp.asarray(weights)
    if jnp.iscomplexobj(weights):
        raise TypeError(f"weights must be real, not {weights.dtype}.")
    if not broadcasts(weights.shape, labels.shape):
        raise ValueError(
            f"weights have shape {weights.shape}, which does not broadcast to labels {labels.shape}."
        )
    weights = lax.expand_dims(weights.astype(dtype), range(labels.ndim - weights.ndim))
    return jnp.where(labels >= 0, sharding.to_meet(weights, labels), 0)
