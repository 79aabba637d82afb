"""A call of a user's own kernel as a problem: its key, its sample inputs, and the check of its results."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core.problem import Arrays, Problem, Specs, describe_operands

type Arguments = tuple[Sequence[Any], Mapping[str, Any]]

TOLERANCE_ROUNDINGS = 8
"""Configs may differ by this many roundings of the result's dtype, relative to its largest value."""
FLOAT8_ROUNDINGS = 3
"""For 8 bits or fewer, where a neighbouring value must pass. Eight roundings of e5m2 would let zeros pass."""
LEAST_TOLERANCE = 2e-3
"""Float32 products are rounded to 10 bits on a GPU by default."""


class UserKnobs(dict[str, Any]):
    """A config as the store holds it: plain values by name."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(sorted(self.items())))

    @classmethod
    def of(cls, config: Any) -> Self:
        if dataclasses.is_dataclass(config):
            config = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        named = config if isinstance(config, Mapping) else {"config": config}
        return cls({str(name): _plain(value) for name, value in named.items()})


def _plain(value: Any) -> int | float | str | bool | None:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int | float | str | None):
        return value
    if " at 0x" in repr(value):
        raise TypeError(
            f"A config holds {value!r}, which reads differently in every process. Use plain data."
        )
    return repr(value)


class UserFunction:
    def __init__(
        self,
        function: Callable[..., Any],
        configs: Mapping[UserKnobs, Any],
        reference: Callable[..., Any] | None,
        sample: Callable[..., Sequence[Any]] | None,
    ) -> None:
        names = dict.fromkeys(name for knobs in configs for name in knobs)
        self.configs = {
            UserKnobs({name: knobs.get(name) for name in names}): x for knobs, x in configs.items()
        }
        self._function, self.reference, self.sample = function, reference, sample
        self.name, self.fingerprint = _identify(function, list(self.configs))
        self.defaults: dict[Any, tuple[UserKnobs, Any]] = {}
        """Caches `UserProblem.default`, which traces the function."""

    def __call__(self, config: Any, arguments: Arguments) -> Any:
        args, kwargs = arguments
        if "config" in inspect.signature(self._function).parameters:
            return self._function(*args, config=config, **kwargs)
        return self._function(*args, config, **kwargs)


def _identify(function: Callable[..., Any], configs: list[UserKnobs]) -> tuple[str, str]:
    """Its name, and a digest of its source, its configs, and the plain values that are bound to it."""
    bound: list[Any] = []
    while isinstance(function := inspect.unwrap(function), functools.partial):
        bound += [*function.args, *function.keywords.items()]
        function = function.func
    with contextlib.suppress(TypeError, ValueError):
        bound += inspect.getclosurevars(function).nonlocals.values()
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        source = repr(getattr(getattr(function, "__code__", None), "co_code", None))
    plain = [value for value in bound if isinstance(value, int | float | str | tuple)]
    text = repr((source, configs, [value for value in plain if " at 0x" not in repr(value)]))
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return name, hashlib.sha256(text.encode()).hexdigest()[:12]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _option_text(value: Any) -> str:
    """The same in every process. A float's value is left out: it is a scale or a rate, and sets no shape."""
    if isinstance(value, float):
        return "float"
    return (
        getattr(value, "__qualname__", type(value).__qualname__) if " at 0x" in repr(value) else repr(value)
    )


def by_position(tree: Any) -> dict[str, Any]:
    """The leaves, under names that sort in their order."""
    leaves = jax.tree.leaves(tree)
    digits = max(3, len(str(len(leaves) - 1)))
    return {f"{index:0{digits}}": leaf for index, leaf in enumerate(leaves)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserProblem(Problem):
    """A call of a user's kernel, of which nothing is known but the shapes."""

    operation: ClassVar[str] = "autotune"

    function: UserFunction
    structure: Any
    options: tuple[tuple[int, str, Any], ...]
    """The leaves of the arguments that are not arrays: each one's position, words for the key, and value."""

    @classmethod
    def of(cls, function: UserFunction, arguments: Arguments) -> Self:
        leaves, structure = jax.tree.flatten_with_path(arguments)
        arrays, options = [], []
        for position, (path, leaf) in enumerate(leaves):
            name = jax.tree_util.keystr(path[1:], simple=True, separator=".")
            if _is_array(leaf):
                arrays.append(jax.typeof(leaf))
            elif isinstance(leaf, Hashable):
                options.append((position, f"{name}={_option_text(leaf)}", leaf))
            else:
                raise TypeError(
                    f"Argument {name} of {function.name} must be an array or hashable, got {leaf!r}."
                )
        operands = describe_operands(by_position(arrays))
        return cls(operands=operands, function=function, structure=structure, options=tuple(options))

    def arguments(self, inputs: Mapping[str, Any]) -> Arguments:
        leaves = [inputs[name] for name, _ in self.operands]
        for position, _, value in self.options:
            leaves.insert(position, value)
        return self.structure.unflatten(leaves)

    def call(self, knobs: UserKnobs, inputs: Arrays) -> Any:
        return self.function(self.function.configs[knobs], self.arguments(inputs))

    @property
    def default(self) -> tuple[UserKnobs, Any]:
        """The first config that traces, with the shapes that it gives."""
        if self in self.function.defaults:
            return self.function.defaults[self]
        errors, name = [], self.function.name
        for knobs in self.function.configs:
            try:
                shapes = jax.eval_shape(functools.partial(self.call, knobs), self.inputs)
                return self.function.defaults.setdefault(self, (knobs, shapes))
            except Exception as error:
                errors.append(error)
        errors[0].add_note(f"None of the {len(errors)} configs of {name} takes these arguments.")
        raise errors[0]

    @property
    def outputs(self) -> Specs:
        return by_position(self.default[1])

    def axes(self, name: str) -> tuple[str | None, ...]:
        return (None,) * self.inputs[name].ndim

    @property
    def flops(self) -> float:
        return 0.0

    def signature(self) -> dict[str, int | str | bool]:
        shapes = " ".join(f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in self.inputs.values())
        options = {"options": " ".join(text for _, text, _ in self.options)} if self.options else {}
        name, fingerprint = self.function.name, self.function.fingerprint
        return {"kernel": name, "arguments": shapes, **options, "source": fingerprint}

    def bucketed(self) -> Self:
        return self  # Which sides are token counts, and which configs suit other sizes, only the user knows.

    def sample(self, key: jax.Array) -> Arrays:
        if self.function.sample:
            args, kwargs = self.arguments(self.inputs)
            made = filter(_is_array, jax.tree.leaves(self.function.sample(key, *args, **kwargs)))
            inputs = by_position([jnp.asarray(leaf) for leaf in made])
            if describe_operands(inputs) != self.operands:
                raise ValueError(f"sample must give arrays like {list(self.inputs.values())}.")
            return inputs
        return {
            name: jax.random.normal(jax.random.fold_in(key, index), x.shape).astype(x.dtype)
            if jnp.issubdtype(x.dtype, jnp.floating)
            else jnp.ones(x.shape, x.dtype)
            for index, (name, x) in enumerate(self.operands)
        }

    @functools.cached_property
    def _first_config(self) -> Callable[[Arrays], Any]:
        return jax.jit(functools.partial(self.call, self.default[0]))

    def error(self, inputs: Arrays, outputs: Arrays) -> float:
        args, kwargs = self.arguments(inputs)
        reference = self.function.reference
        right = jax.tree.leaves(reference(*args, **kwargs) if reference else self._first_config(inputs))
        ours, theirs = ([np.shape(x) for x in arrays] for arrays in (outputs.values(), right))
        if ours != theirs:
            raise ValueError(f"reference gives arrays of shapes {theirs}, but the kernel gives {ours}.")
        return float(np.max([_distance(*pair) for pair in zip(outputs.values(), right, strict=True)]))


@jax.jit
def _distance(got: jax.Array, want: jax.Array) -> jax.Array:
    """In units of the tolerance. Integers must be equal."""
    if not jnp.issubdtype(got.dtype, jnp.inexact):
        return jnp.where(jnp.array_equal(got, want), 0.0, jnp.inf)
    roundings = FLOAT8_ROUNDINGS if got.dtype.itemsize == 1 else TOLERANCE_ROUNDINGS
    tolerance = max(roundings * float(jnp.finfo(got.dtype).eps) / 2, LEAST_TOLERANCE)
    wide = jnp.float32 if got.dtype.itemsize < 4 else got.dtype
    got, want = got.astype(wide), want.astype(wide)
    size = jnp.max(jnp.abs(want), where=jnp.isfinite(want), initial=1e-30)
    gaps = jnp.where(got == want, 0, jnp.abs(got - want))
    return jnp.where(jnp.isnan(gaps).any(), jnp.nan, jnp.max(gaps, initial=0) / (tolerance * size))
