"""`pk.autotune`: the tuner and its store for a user's own kernel."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.dispatch.interface import Arrays, Kernel, Problem, Specs, Standing, describe_operands
from pallas_kernels.hardware.chip import Chip, describe
from pallas_kernels.tuner import lookup, mode
from pallas_kernels.tuner.lookup import Question

type Arguments = tuple[Sequence[Any], Mapping[str, Any]]

TOLERANCE_ROUNDINGS = 8
"""Configs may differ by this many roundings of the result's dtype, relative to its largest value."""
LEAST_TOLERANCE = 2e-3
"""Float32 products are rounded to 10 bits on a GPU by default."""


@dataclasses.dataclass(frozen=True)
class UserCall:
    """One call of an autotuned kernel, and the config that it got."""

    question: Question
    config: Any
    source: str

    @property
    def is_pinned(self) -> bool:
        return self.source == "config"


@dataclasses.dataclass(eq=False)
class _Collector:
    calls: list[UserCall] = dataclasses.field(default_factory=list)


_collector = jax.make_user_context(None)


@contextlib.contextmanager
def collecting() -> Iterator[list[UserCall]]:
    """Gathers the calls of autotuned kernels that are traced inside the block."""
    collector = _Collector()
    with _collector(collector):
        yield collector.calls


def autotune(
    configs: Iterable[Any],
    *,
    reference: Callable[..., Any] | None = None,
    sample: Callable[..., Sequence[Any]] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns `kernel(*arrays, config)` into a function of the arrays alone, whose config is tuned.

    It is tuned as the package's kernels are: by `pk.tune`, or when first traced in online mode. Until then it
    gets the first config that traces. Editing the kernel's source retires its stored results.
    Arguments that are not arrays reach the kernel as they are, and `config=` overrides the tuner.

    Args:
        configs: the candidates, such as dicts, dataclasses or ints. The kernel gets one as it is.
        reference: `reference(*arrays)` gives the right result. It may use NumPy. By default the first
            config gives it.
        sample: `sample(key, *shapes)` gives inputs to tune on. By default floats are normal, all else 1.
    """
    if isinstance(configs, Mapping | str) or not isinstance(configs, Iterable):
        raise TypeError(
            f"configs must be a list, such as [{{'block': 64}}, {{'block': 128}}], got {configs!r}."
        )
    by_knobs = {_Knobs.of(config): config for config in configs}
    if not by_knobs:
        raise ValueError("configs is empty: give at least one.")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        kernel = UserKernel(function, by_knobs, reference, sample)

        @functools.wraps(function)
        def tuned_function(*args: Any, config: Any = None, **kwargs: Any) -> Any:
            call = kernel.choose((args, kwargs), config)
            if _collector.value is not None:
                _collector.value.calls.append(call)
            return kernel.call(call.config, (args, kwargs))

        return tuned_function

    return decorate


class _Knobs(dict[str, Any]):
    """A config as the store holds it: plain values by name."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(sorted(self.items())))

    def __missing__(self, name: str) -> None:
        return None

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


class UserKernel(Kernel["UserProblem", _Knobs]):
    implementation: ClassVar[str] = "user"

    def __init__(
        self,
        function: Callable[..., Any],
        configs: Mapping[_Knobs, Any],
        reference: Callable[..., Any] | None,
        sample: Callable[..., Sequence[Any]] | None,
    ) -> None:
        names = dict.fromkeys(name for knobs in configs for name in knobs)
        self._configs = {
            _Knobs({name: knobs[name] for name in names}): each for knobs, each in configs.items()
        }
        self._function, self.reference, self.sample = function, reference, sample
        self._first_to_trace: dict[UserProblem, tuple[_Knobs, Any]] = {}
        self.name, self.fingerprint = _identify(function, list(self._configs))

    def choose(self, arguments: Arguments, pinned: Any) -> UserCall:
        problem, chip = UserProblem.of(self, arguments), describe(_device_of(jax.tree.leaves(arguments)))
        question = Question(problem, chip, [self])
        if pinned is not None:
            return UserCall(question, pinned, "config")
        if len(self._configs) > 1 and (found := lookup.tuned(problem, chip, [self], mode.current())):
            return UserCall(question, self._configs[found.config], found.source)
        return UserCall(question, self._configs[self.default(problem)[0]], "the first config that traces")

    def call(self, config: Any, arguments: Arguments) -> Any:
        args, kwargs = arguments
        if "config" in inspect.signature(self._function).parameters:
            return self._function(*args, config=config, **kwargs)
        return self._function(*args, config, **kwargs)

    def traceable(self, problem: "UserProblem", knobs: _Knobs) -> Callable[[Arrays], Any]:
        return lambda inputs: self.call(self._configs[knobs], problem.arguments(inputs))

    def default(self, problem: "UserProblem") -> tuple[_Knobs, Any]:
        """The first config that traces, with the shapes that it gives."""
        errors = []
        for knobs in self._configs:
            if problem in self._first_to_trace:
                break
            try:
                shapes = jax.eval_shape(self.traceable(problem, knobs), problem.inputs)
                self._first_to_trace[problem] = knobs, shapes
            except Exception as error:
                errors.append(error)
        if problem not in self._first_to_trace:
            errors[0].add_note(f"None of the {len(errors)} configs of {self.name} takes these arguments.")
            raise errors[0]
        return self._first_to_trace[problem]

    def standing(self, problem: "UserProblem", chip: Chip) -> Standing:
        return Standing.NATIVE

    def refusal(self, problem: "UserProblem", chip: Chip) -> None:
        return None

    def configs(self, problem: "UserProblem", chip: Chip) -> list[_Knobs]:
        return list(dict.fromkeys([self.default(problem)[0], *self._configs]))

    def run(self, problem: "UserProblem", config: _Knobs, chip: Chip, inputs: Arrays) -> Arrays:
        return _by_position(self.traceable(problem, config)(inputs))


def _identify(function: Callable[..., Any], configs: list[_Knobs]) -> tuple[str, str]:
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


def _device_of(leaves: Sequence[Any]) -> Any:
    """A traced array does not know its device, so the default one stands in."""
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            return next(iter(leaf.devices()))
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _option_text(value: Any) -> str:
    """The same in every process. A float's value is left out: it is a scale or a rate, and sets no shape."""
    if isinstance(value, float):
        return "float"
    return (
        getattr(value, "__qualname__", type(value).__qualname__) if " at 0x" in repr(value) else repr(value)
    )


def _by_position(tree: Any) -> dict[str, Any]:
    return {f"{index:03}": leaf for index, leaf in enumerate(jax.tree.leaves(tree))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserProblem(Problem):
    """A call of a user's kernel, of which nothing is known but the shapes."""

    operation: ClassVar[str] = "autotune"

    kernel: UserKernel
    structure: Any
    options: tuple[tuple[int, str, Any], ...]
    """The leaves of the arguments that are not arrays: each one's position, words for the key, and value."""

    @classmethod
    def of(cls, kernel: UserKernel, arguments: Arguments) -> Self:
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
                    f"Argument {name} of {kernel.name} must be an array or hashable, got {leaf!r}."
                )
        operands = describe_operands(_by_position(arrays))
        return cls(operands=operands, kernel=kernel, structure=structure, options=tuple(options))

    def arguments(self, inputs: Mapping[str, Any]) -> Arguments:
        leaves = [inputs[name] for name, _ in self.operands]
        for position, _, value in self.options:
            leaves.insert(position, value)
        return self.structure.unflatten(leaves)

    @property
    def outputs(self) -> Specs:
        return _by_position(self.kernel.default(self)[1])

    def axes(self, name: str) -> tuple[str | None, ...]:
        return (None,) * self.inputs[name].ndim

    @property
    def flops(self) -> float:
        return 0.0

    def signature(self) -> dict[str, int | str | bool]:
        shapes = " ".join(f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in self.inputs.values())
        options = {"options": " ".join(text for _, text, _ in self.options)} if self.options else {}
        return {"kernel": self.kernel.name, "arguments": shapes, **options, "source": self.kernel.fingerprint}

    def bucketed(self) -> Self:
        return self  # Which sides are token counts, and which configs suit other sizes, only the user knows.

    def sample(self, key: jax.Array) -> Arrays:
        if self.kernel.sample:
            args, kwargs = self.arguments(self.inputs)
            made = filter(_is_array, jax.tree.leaves(self.kernel.sample(key, *args, **kwargs)))
            inputs = _by_position([jnp.asarray(leaf) for leaf in made])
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
        return jax.jit(self.kernel.traceable(self, self.kernel.default(self)[0]))

    def error(self, inputs: Arrays, outputs: Arrays) -> float:
        args, kwargs = self.arguments(inputs)
        reference = self.kernel.reference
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
    tolerance = max(TOLERANCE_ROUNDINGS * float(jnp.finfo(got.dtype).eps) / 2, LEAST_TOLERANCE)
    wide = jnp.float32 if got.dtype.itemsize < 4 else got.dtype
    got, want = got.astype(wide), want.astype(wide)
    size = jnp.max(jnp.abs(want), where=jnp.isfinite(want), initial=1e-30)
    gaps = jnp.where(got == want, 0, jnp.abs(got - want))
    return jnp.where(jnp.isnan(gaps).any(), jnp.nan, jnp.max(gaps, initial=0) / (tolerance * size))
