"""Reads a call of cuDNN's attention, as `jax.nn.dot_product_attention` makes it."""

import math

from jax import lax

from pallas_kernels.analysis.accelerate.attention import Operands, build
from pallas_kernels.analysis.accelerate.match import Match, check_sizes
from pallas_kernels.analysis.accelerate.scores import Bias, Mask, Scores
from pallas_kernels.analysis.matching.axes import View, new_dims
from pallas_kernels.analysis.matching.conditions import Reader, band
from pallas_kernels.analysis.matching.graph import MismatchError, Node, jax_function


def is_cudnn_attention(node: Node) -> bool:
    return jax_function(node.equation) == "_dot_product_attention"


def match_cudnn(node: Node) -> Match:
    """Only calls in which every row is proven to see a key, since cuDNN does not define the others."""
    (call,) = (x for x in node.bodies[0].nodes if x.name == "dot_product_attention_fwd_wrapper")
    params, (query, key, value, bias, *others) = call.params, node.inputs
    check_sizes(query, key, value)
    kind, window = params["mask_type"].name, params["sliding_window_length"]
    unknown = {
        "an axis that vmap maps": len(node.output.shape) > 4,
        "dropout": params["dropout_rate"] > 0,
        "lengths, offsets, pages or a score_mod": any(0 not in x.shape for x in others)
        or params.get("score_mod"),
        "a residual": len(node.outputs) > 1,
        f"the mask type {kind}": kind not in ("NO_MASK", "CAUSAL"),
        "a window without is_causal": window is not None and kind != "CAUSAL",
        "a causal mask that is not square": kind == "CAUSAL" and query.shape[1] != key.shape[1],
        "the layout BNTH": params["layout"] != 0,
    }
    if names := [name for name, is_used in unknown.items() if is_used]:
        raise MismatchError(f"it calls cuDNN with {names[0]}")

    batch, queries, keys, shared, group, dim, value_dim = new_dims(
        [*query.shape[:2], *key.shape[1:3], query.shape[2] // key.shape[2], key.shape[3], value.shape[3]]
    )
    heads = shared + group
    reader = Reader(queries, keys, group)
    scores = Scores(reader, factor=float(params["scale"]))
    if kind == "CAUSAL":
        scores.terms.append(Mask(band(None if window is None else 1 - window, 0), -math.inf, hides=True))
    if 0 not in bias.shape:
        full = zip((batch, heads, queries, keys), bias.shape, strict=True)
        scores.add(Bias(View(bias, tuple(each if size != 1 else () for each, size in full))), bias.dtype)
    masking, biases = scores.resolve()
    if masking.empty_rows:
        raise MismatchError("it calls cuDNN with a bias or mask that may leave a row without keys")
    operands = Operands(
        query=View(query, (batch, queries, heads, dim)),
        key=View(key, (batch, keys, shared, dim)),
        value=View(value, (batch, keys, shared, value_dim)),
        out=View(node.output, (batch, queries, heads, value_dim)),
        queries=queries,
        keys=keys,
        dim=dim,
        value_dim=value_dim,
        group=group,
        shared=batch + shared,
    )
    arithmetic = {"dtype": query.dtype, "precision": lax.Precision.DEFAULT, "was_fused": True}
    return Match(*build(operands, scores, masking, biases, **arithmetic), [node])
