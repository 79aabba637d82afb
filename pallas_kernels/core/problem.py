"""What to compute: one pass of one operation."""

import abc
import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax

type Arrays = Mapping[str, jax.Array]
type Specs = Mapping[str, jax.ShapeDtypeStruct]
type Operands = tuple[tuple[str, jax.ShapeDtypeStruct], ...]


def describe_operands(arrays: Mapping[str, Any]) -> Operands:
    """The names, shapes and dtypes of `arrays`, hashable and in a fixed order."""
    return tuple((name, jax.ShapeDtypeStruct(x.shape, x.dtype)) for name, x in sorted(arrays.items()))


def is_symbolic(*sizes: Any) -> bool:
    """Whether any is a dimension that `jax.export` leaves open. Compare those with `!=`, not with `>`."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size in (1, whole) for size, whole in sizes)


def bytes_of(array: Any) -> float:
    """Values of 4 bits count as packed."""
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return array.size * (array.dtype.itemsize if is_key else jax.dtypes.itemsize_bits(array.dtype) / 8)


def bucket(count: int) -> int:
    """Rounds a token count up to the next of 0, 1, 2, 4, ..., 128, 192, 256, 384, 512, 768, ..."""
    power = 1 << (count - 1).bit_length() if count else 0
    return power * 3 // 4 if 128 < count <= power * 3 // 4 else power


class PassName(enum.StrEnum):
    """The base of each operation's enum of passes. The values are the keys of `config` and of the store."""

    def __repr__(self) -> str:
        return repr(self.value)


class Pass(PassName):
    FORWARD = "forward"
    BACKWARD = "backward"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(abc.ABC):
    """One pass of one operation: named operands in, named results out.

    Subclasses add their options as fields and derive every size from `operands`, so that `vmap` and
    sharding can resize a problem by replacing those alone.
    """

    operation: ClassVar[str]
    """The name of its `Operation`."""
    passes: ClassVar[type[PassName]] = Pass
    """Every `pass_name` of the operation, so that a misspelt entry of `config` is refused."""
    is_auxiliary: ClassVar[bool] = False
    """A step beside another operation's passes. It has no knobs, and XLA does it for other backends."""

    operands: Operands
    pass_name: PassName = Pass.FORWARD
    """The entry of the user's `config` that applies."""

    @property
    def inputs(self) -> Specs:
        return dict(self.operands)

    def as_type[P: Problem](self, kind: type[P]) -> P:
        """With the fields that both types have."""
        shared = kind.__dataclass_fields__.keys() & (field.name for field in dataclasses.fields(self))
        return kind(**{name: getattr(self, name) for name in shared})

    def has(self, operand: str) -> bool:
        return operand in self.inputs

    @property
    def is_symbolic(self) -> bool:
        return any(is_symbolic(*spec.shape) for _, spec in self.operands)

    def with_operands(self, arrays: Mapping[str, Any]) -> Self:
        """The same options on operands of other shapes."""
        return dataclasses.replace(self, operands=describe_operands(arrays))

    @property
    @abc.abstractmethod
    def outputs(self) -> Specs:
        """What a kernel returns."""

    @abc.abstractmethod
    def axes(self, name: str) -> tuple[str | None, ...]:
        """A label for each axis of an input or output; None for one that cannot be split.

        Splitting all axes of one label into equal parts gives independent problems. An input without
        the label, or of size 1 along it, is shared by the parts; such an output is their sum. `vmap`
        folds its axis into the label that needs the fewest copies, which is usually "batch".
        """

    def needing_only(self, outputs: frozenset[str]) -> Self:
        """A problem of the same inputs that gives at least these outputs, with less work if it can."""
        return self

    @property
    def aliases(self) -> Mapping[str, str]:
        """Maps each output that updates an input in place to that input, which has the same type and axes."""
        return {}

    @property
    def input_output_aliases(self) -> dict[int, int]:
        """`aliases` for a `pallas_call` that takes `inputs` and returns `outputs` in their order."""
        inputs, outputs = list(self.inputs), list(self.outputs)
        return {inputs.index(source): outputs.index(name) for name, source in self.aliases.items()}

    def broadcasts(self, name: str) -> bool:
        """Whether kernels take this input with size 1 along a labelled axis on which others are longer."""
        return False

    @property
    def linear_inputs(self) -> tuple[str, ...]:
        """The inputs that are tangents, if it is a derivative in forward mode."""
        return ()

    def transposed(self) -> "Problem":
        """Takes this one's other inputs and its outputs, and gives its `linear_inputs`, all by name."""
        raise NotImplementedError

    @property
    def linear_factors(self) -> tuple[str, ...]:
        """The inputs in each of which its one output, "out", is linear. JAX may then differentiate it."""
        return ()

    def transposed_by(self, factor: str) -> tuple["Problem", Mapping[str, str]]:
        """The problem whose "out" is this factor's gradient, and the names that its inputs have here."""
        raise NotImplementedError

    @property
    def is_paired(self) -> bool:
        """Whether it has a `leading_pass`, or is one."""
        return False

    @property
    def leading_pass(self) -> "Problem | None":
        """Another pass that must round as this one does. This one takes the implementation that it gets."""
        return None

    @property
    def needs_x64(self) -> bool:
        specs = (*self.inputs.values(), *self.outputs.values())
        return any(x.dtype.name in ("float64", "int64", "uint64", "complex128") for x in specs)

    @property
    def is_reproducible(self) -> bool:
        """Whether the user asked for that. Tuning then moves no pass of a pair to another implementation."""
        return False

    @property
    def has_fixed_bits(self) -> bool:
        """Whether a row's result must depend neither on the other rows nor on tuning, so none is used."""
        return self.is_reproducible and self.pass_name is Pass.FORWARD

    @property
    def is_consistent(self) -> bool:
        """Whether inputs that belong together still fit each other, after `vmap` has resized some of them."""
        return True

    def around_sum(
        self, inputs: Arrays, run: Callable[[Self, Arrays], Arrays], add_up: Callable[[jax.Array], jax.Array]
    ) -> Arrays:
        """Computes the outputs when a contraction (a label that no output has) is split over devices.

        `run` computes a problem and `add_up` sums over the devices. A problem with an epilogue overrides
        this, to apply the epilogue after the all-reduce.
        """
        return {name: add_up(x) for name, x in run(self, inputs).items()}

    @property
    @abc.abstractmethod
    def flops(self) -> float:
        """The useful operations, as far as shapes and static options tell."""

    @property
    def bytes_moved(self) -> float:
        """Each input read once and each output written once."""
        return sum(map(bytes_of, [*self.inputs.values(), *self.outputs.values()]))

    @abc.abstractmethod
    def signature(self) -> dict[str, int | str | bool]:
        """All that affects which config is fastest, as readable plain data. It is the tuning key."""

    @property
    def token_counts(self) -> tuple[str, ...]:
        """The entries of `signature` in which a nearby shape may differ."""
        return ()

    @abc.abstractmethod
    def bucketed(self) -> Self:
        """The problem with its token counts rounded up, so that nearby lengths share one tuning result."""
