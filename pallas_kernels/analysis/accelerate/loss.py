"""A product, its softmax cross-entropy, and a weighted sum of that over the tokens."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.analysis.accelerate import policies
from pallas_kernels.analysis.accelerate.match import (
    DIFFERENTIATED,
    Match,
    Options,
    check_sizes,
    nodes_between,
)
from pallas_kernels.analysis.accelerate.products import Product, check_product, operand_dtype
from pallas_kernels.analysis.matching.axes import Dim, Layout, View, atoms, is_rounding, new_dims, size_of
from pallas_kernels.analysis.matching.expressions import constant, is_same
from pallas_kernels.analysis.matching.graph import MismatchError, Node
from pallas_kernels.analysis.matching.labels import Outside, Pick, is_squeeze, match_gather, match_one_hot
from pallas_kernels.analysis.matching.score_matrices import is_differentiated
from pallas_kernels.analysis.matching.softmax import match_log_sum_exp, unknown_step, without_shift
from pallas_kernels.core.precision import canonical_precision, sum_dtype
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.loss import api
from pallas_kernels.ops.loss.softmax import Objective

_MOST_STEPS = 200
_IN_LOSS, _IN_LOGITS = "in the loss", "between the product and the softmax"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropy(Product):
    kind = "loss"

    layouts: tuple[Layout, ...]
    """Of x, w, the labels, the bias if there is one, and the weights."""
    window: tuple[tuple[int, int], ...]
    """The slice of the tokens that has a loss."""
    vocabulary_axis: int
    has_bias: bool
    soft_cap: float | None
    outside: Outside
    picks_logits: bool
    """Whether the labels pick from the logits, and not from the log-probabilities."""
    factor: float
    weightings: tuple[str, ...]
    """How each of the weights applies, the last one first: "mul", "div", "where" or "unless"."""
    result_shape: tuple[int, ...]

    def narrows(self, options: Options) -> bool:
        return False  # The product alone gains that too.

    def describe(self) -> str:
        _, tokens, width, vocabulary = self.sizes
        parts = ["a bias"] * self.has_bias + ["a soft cap"] * (self.soft_cap is not None)
        parts += ["weights"] * bool(self.weightings)
        return ", ".join([f"{self.dtype}[{tokens}, {width}] @ [{width}, {vocabulary}]", *parts])

    def __call__(self, operands: Sequence[jax.Array], options: Options) -> jax.Array:
        x, w, labels, *others = (f(each) for f, each in zip(self.layouts, operands, strict=True))
        bias = others.pop(0) if self.has_bias else None
        x = x[tuple(slice(*limits) for limits in self.window)]
        weights, is_selected = self._weights(others)
        last = self.sizes[3] - 1
        labels = labels.astype(np.int32) if labels.dtype.itemsize < 4 else labels
        is_inside = (labels >= 0) & (labels <= last) | (self.outside == "clipped")
        # A gather of logits fills in NaN, and the gradient of that token's log-sum-exp remains.
        outside = last + 1 if self.picks_logits else -1
        labels = jnp.where(is_inside, jnp.clip(labels, 0, last).astype(np.int32), outside)
        inputs = {"x": x, "w": w, "labels": jnp.where(is_selected, labels, -1)}
        inputs |= {} if bias is None else {"bias": bias}
        loss = self._weighted_sum(inputs, weights, options)
        # The kernel ignores the weight of a token without a label, where the original has 0 / 0.
        is_nan = ~(is_inside & is_selected) & ~jnp.isfinite(weights)
        loss += jnp.where(is_nan.any(), math.nan, 0)
        if self.outside == "nan":
            is_filled = is_selected & ~is_inside
            fill = jnp.where(is_filled, math.nan, 0).astype(weights.dtype)
            loss += (jnp.where(is_filled, weights, 0) * fill).sum()
        return (loss * self.factor).astype(self.result_dtype).reshape(self.result_shape)

    def _weighted_sum(self, inputs: Arrays, weights: jax.Array, options: Options) -> jax.Array:
        objective = Objective(soft_cap=self.soft_cap, z_loss=0.0, label_smoothing=0.0, takes_any_label=True)
        precision = canonical_precision(self.precision or lax.Precision.DEFAULT)
        dtype = options.compute_dtype_unless_fp8
        problem = api.describe(inputs, objective, self.vocabulary_axis, precision, dtype)
        counted = api.counted_weights(weights, inputs["labels"], problem.outputs["losses"].dtype)
        outputs = api.apply(problem, {**inputs, "weights": counted}, implementation=options.implementation)
        return outputs["loss"]

    def _weights(self, arrays: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Each token's weight, and whether every `where` keeps its loss."""
        wide = sum_dtype(self.dtype)
        weights, is_selected = jnp.ones((), wide), jnp.ones((), bool)
        for how, array in reversed(list(zip(self.weightings, arrays, strict=True))):
            if how in ("mul", "div"):
                weights = (jnp.multiply if how == "mul" else jnp.divide)(weights, array.astype(wide))
            else:
                is_kept = array if how == "where" else ~array
                weights, is_selected = jnp.where(is_kept, weights, 0), is_selected & is_kept
        return weights, is_selected


def after_logarithm(product: Node) -> list[Node]:
    """Among the nodes between this product and the next, each `log` and all that depends on one."""
    found, pending = {product}, [product]
    while pending and len(found) < _MOST_STEPS:
        users = {
            user for value in pending.pop().outputs for user in value.users if user.name != "dot_general"
        }
        pending += sorted(users - found, key=lambda node: node.index)
        found |= users
    logarithmic: list[Node] = []
    for node in sorted(found, key=lambda node: node.index):
        if node.name == "log" or any(value.node in logarithmic for value in node.inputs):
            logarithmic.append(node)
    return logarithmic


def match_loss(product: Node) -> Match:
    check_product(product)
    if is_differentiated(product):
        raise MismatchError(DIFFERENTIATED)
    if policies.is_kept(product):
        raise MismatchError("a checkpoint's policy saves its logits")
    logarithmic = after_logarithm(product)
    sums = (node for node in logarithmic if node.name == "reduce_sum" and math.prod(node.output.shape) == 1)
    if (root := next(sums, None)) is None:
        raise MismatchError("it is not summed over the tokens, which would cost the backward pass a product")
    nodes = nodes_between(product, root, (), "logits or losses")
    check_sizes(*(value for node in nodes for value in node.outputs))
    total = _Sum(set(nodes))
    pick, logits = total.read(View(root.output, new_dims(root.output.shape)))
    if logits.value.node not in total.nodes:
        raise MismatchError("its logits only decide the labels of another loss")
    vocabulary = pick.vocabulary
    token_dims = tuple(dim for dim in logits.dims if atoms(dim) != atoms(vocabulary))
    tokens = set(atoms(*token_dims))
    is_summed_once = set(atoms(total.axes)) - set(atoms(vocabulary)) == tokens
    if not is_summed_once or any(not set(view.axes) <= tokens for _, view in total.weightings):
        raise MismatchError("its weights are not one number for each token")
    if len(token_dims) != len(logits.dims) - 1 or len(atoms(*token_dims)) != len(tokens):
        raise MismatchError("a reshape mixes up the axes of its logits")

    head = _Head(set(nodes), vocabulary, token_dims)
    x, w, width = head.read(logits, product)
    vocabulary_axis = int(set(w.axes[:1]) <= set(atoms(width)))
    views = [
        (x, (*head.whole_dims, width)),
        (w, (width, vocabulary) if vocabulary_axis else (vocabulary, width)),
        (pick.labels, head.token_dims),
        *([(head.bias, (vocabulary,))] if head.bias else []),
        *((view, head.token_dims) for _, view in total.weightings),
    ]
    recipe = CrossEntropy(
        sizes=(1, size_of(*token_dims), size_of(width), size_of(vocabulary)),
        dtype=operand_dtype(product),
        result_dtype=root.output.dtype,
        precision=product.params["precision"],
        layouts=tuple(Layout.between(view.dims, dims) for view, dims in views),
        window=head.window,
        vocabulary_axis=vocabulary_axis,
        has_bias=head.bias is not None,
        soft_cap=head.soft_cap,
        outside=pick.outside,
        picks_logits=total.picks_logits,
        factor=total.factor,
        weightings=tuple(how for how, _ in total.weightings),
        result_shape=root.output.shape,
    )
    operands = [view.value for view, _ in views]
    return Match(recipe, operands, nodes_between(product, root, operands, "logits or losses"))


@dataclasses.dataclass
class _Reader:
    nodes: set[Node]
    """Those that depend on the product."""

    def sides(self, view: View) -> list[int]:
        return [side for side, value in enumerate(view.node.inputs) if value.node in self.nodes]


@dataclasses.dataclass
class _Sum(_Reader):
    """Reads `factor * sum(weights * (log_sum_exp(logits) - logits[label]))` backwards."""

    factor: float = 1.0
    weightings: list[tuple[str, View]] = dataclasses.field(default_factory=list)
    axes: Dim = ()
    """Those that are summed."""
    picks_logits: bool = False

    def read(self, view: View) -> tuple[Pick, View]:
        """The labels and the logits."""
        view, pick = self._linear_steps(view)
        if pick is None and view.value.made_by == "gather":
            pick = match_gather(view)
        if pick is not None:  # Of log-probabilities.
            difference = pick.source.source(is_rounding)
            if difference.value.made_by != "sub":
                raise MismatchError(unknown_step(difference, _IN_LOSS))
            logits, normalizer = difference.operands()
            self.factor = -self.factor
        elif view.value.made_by == "sub":
            normalizer, picked = map(_before_moves, view.operands())
            if normalizer.value.made_by == "gather":
                normalizer, picked, self.factor = picked, normalizer, -self.factor
            if picked.value.made_by != "gather":
                raise MismatchError(unknown_step(picked, "where a label's logit should be"))
            pick = match_gather(picked)
            logits, self.picks_logits = pick.source, True
        else:
            raise MismatchError(unknown_step(view, _IN_LOSS))
        if not is_same(match_log_sum_exp(normalizer, pick.vocabulary), logits):
            raise MismatchError("its softmax is not of the logits that it picks from")
        return pick, without_shift(logits, pick.vocabulary)[0]

    def _linear_steps(self, view: View) -> tuple[View, Pick | None]:
        """Stops at a step that is not linear in a token's loss, or at a one-hot array."""
        while True:
            view = _before_moves(view)
            name, sides = view.value.made_by, self.sides(view)
            side = sides[0]
            if name == "reduce_sum":
                view = self._before_sum(view)
                continue
            if len(sides) > 1:
                return view, None
            if name == "neg":
                self.factor = -self.factor
            elif name == "mul" or (name, side) == ("div", 0):
                other = view.operand(1 - side)
                if (number := constant(other.value)) is not None and number:
                    self.factor *= number if name == "mul" else 1 / number
                elif name == "mul" and (pick := match_one_hot(other, view.operand(side))):
                    return view, pick
                else:
                    self.weightings.append((view.node.name, other.source()))
            elif name == "select_n" and side and view.node.inputs[0].dtype == bool:
                if constant(view.node.inputs[3 - side]) != 0:
                    return view, None
                if side == 2 and (pick := match_one_hot(view.operand(), view.operand(side))):
                    return view, pick
                self.weightings.append(("where" if side == 2 else "unless", view.operand().source()))
            else:
                return view, None
            view = view.operand(side)

    def _before_sum(self, view: View) -> View:
        source, places = view.node.inputs[0], view.node.params["axes"]
        kept, new = iter(view.dims), new_dims(source.shape)
        self.axes += atoms(*(new[place] for place in places))
        return View(source, tuple(dim if place in places else next(kept) for place, dim in enumerate(new)))


def _before_moves(view: View) -> View:
    """Goes back through moves, casts, and gathers that only squeeze an axis."""
    while (view := view.source(is_rounding)).value.node and is_squeeze(view.node):
        source, dims = view.node.inputs[0], (dim for dim in view.dims if dim)
        view = View(source, tuple(next(dims) if size != 1 else () for size in source.shape))
    return view


@dataclasses.dataclass
class _Head(_Reader):
    """Reads `cap * tanh((x @ w + bias) / cap)[tokens]` backwards."""

    vocabulary: Dim
    token_dims: tuple[Dim, ...]
    bias: View | None = None
    soft_cap: float | None = None
    window: tuple[tuple[int, int], ...] = ()
    _before_slice: tuple[Dim, ...] | None = None

    @property
    def whole_dims(self) -> tuple[Dim, ...]:
        """The tokens' dimensions, before any slice."""
        return self._before_slice or self.token_dims

    def read(self, view: View, product: Node) -> tuple[View, View, Dim]:
        """x, w and the axes that the product sums."""
        factor = 1.0
        while (view := view.source(is_rounding)).value.node is not product:
            name, (side, *others) = view.value.made_by, self.sides(view)
            if name == "slice" and not self.window:
                view = self._unsliced(view)
                continue
            is_scaling = name == "mul" or (name, side) == ("div", 0)
            if others or self.bias:
                raise MismatchError(unknown_step(view, _IN_LOGITS))
            if is_scaling and (number := constant(view.node.inputs[1 - side])) and 0 < number < math.inf:
                factor *= number if name == "mul" else 1 / number
            elif name == "tanh" and self.soft_cap is None:
                self.soft_cap = factor
            elif name == "add" and set(view.operand(1 - side).source().axes) <= set(atoms(self.vocabulary)):
                self.bias = view.operand(1 - side).source()
            else:
                raise MismatchError(unknown_step(view, _IN_LOGITS))
            view = view.operand(side)
        if not math.isclose(factor, 1, rel_tol=1e-6):
            raise MismatchError("its logits are scaled")
        x, w = sorted(view.factors(), key=lambda each: each.depends_on(self.vocabulary))
        if x.depends_on(self.vocabulary) or w.depends_on(*self.whole_dims):
            raise MismatchError("its tokens do not share one matrix")
        return x, w.source(), tuple(axis for axis in x.axes if not view.depends_on((axis,)))

    def _unsliced(self, view: View) -> View:
        """As in `logits[:, :-1]`, which drops the same rows of x."""
        params, source = view.node.params, view.node.inputs[0]
        places = [place for place, dim in enumerate(view.dims) if atoms(dim) != atoms(self.vocabulary)]
        cut = [place for place, size in enumerate(source.shape) if size != view.value.shape[place]]
        if (
            set(params["strides"] or [1]) != {1}
            or len(places) != len(view.dims) - 1
            or not set(cut) <= set(places)
        ):
            raise MismatchError("it takes a part of the vocabulary, or a stride of the tokens")
        new = new_dims(source.shape)
        dims = tuple(new[place] if place in cut else dim for place, dim in enumerate(view.dims))
        self.token_dims = tuple(view.dims[place] for place in places)
        self._before_slice = tuple(dims[place] for place in places)
        self.window = tuple(
            (int(params["start_indices"][i]), int(params["limit_indices"][i])) for i in places
        )
        return View(source, dims)
