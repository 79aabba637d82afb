"""A model as its weights and its kinds of attention, and the calls that programs make for them."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from pallas_kernels.core.workload import Workload
from pallas_kernels.ops.attention.workload import Attention
from pallas_kernels.ops.experts.workload import Experts
from pallas_kernels.ops.loss.workload import Loss
from pallas_kernels.ops.matmul.workload import Matmul

FORMS = (
    "packed",
    "padded",
    "paged",
    "offset",
    "joined",
    "fused",
    "unfused",
    "float32_logits",
    "loss",
    "experts",
)
"""Other ways to write a model's calls. Each is a problem of its own to the tuner."""
PAGE_SIZES = (16, 32, 64, 128, 256)


@dataclasses.dataclass(frozen=True)
class Linear:
    """One weight [k, n], or two if it is gated."""

    name: str
    n: int
    k: int
    settings: tuple[str, ...]
    """The config's names for what decides its shape."""
    _: dataclasses.KW_ONLY
    bias: bool = False
    activation: str | None = None
    gated: bool = False
    residual: bool = False
    """It ends a block, so that a program may add the block's input to it."""
    joined: int | None = None
    """Set on the query projection: the width of the fused QKV weight."""
    experts: int | None = None
    experts_per_token: int = 1
    transposed: bool = False
    in_source: bool = False
    """It is applied to the encoder's or the image tower's tokens, whose length is `Model.source`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heads:
    """One layer's attention. `Attention` explains the options that it shares."""

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    causal: bool = True
    window: int | None = None
    radius: int | None = None
    chunk: int | None = None
    """A query sees only the keys in its own run of this many tokens."""
    soft_cap: float | None = None
    sinks: bool = False
    bias: bool = False
    alibi: bool = False
    latent: tuple[int, int] | None = None
    """The columns of a latent cache, and those of them that are values."""
    cross: bool = False
    """Cross-attention: its keys are the encoder's tokens."""
    in_source: bool = False
    """It is a layer of the encoder or the image tower."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"its {self.heads} attention heads are not a multiple of its {self.kv_heads} key heads."
            )


type Part = Linear | Heads


@dataclasses.dataclass(frozen=True)
class Length:
    most: int | None = None
    """Tokens in a sequence, if the config says."""
    is_fixed: bool = False
    """Every sequence has that many, as the patches of an image do."""

    def within(self, tokens: int) -> int:
        return self.most if self.most and (self.is_fixed or self.most < tokens) else tokens


@dataclasses.dataclass(frozen=True)
class Projection:
    linear: Linear
    call: Matmul
    count: int
    """How many layers have it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    parts: Mapping[Part, int]
    """Each part, with the number of layers that have it."""
    vocabulary: Linear | None = None
    """The product that gives the logits."""
    length: Length = Length()
    source: Length | None = None
    """The length in a second stack of layers: an encoder, or the image tower beside a text tower."""
    decodes: bool = True
    dtype: str = "bfloat16"

    def projections(self, tokens: int) -> Iterator[Projection]:
        """The products of one forward pass, each weight apart."""
        batch, length, source_length = self._batch(tokens)
        rows = (batch * length, batch * source_length) if self.source else (tokens, 0)
        for linear, count in self._linears().items():
            call = self._product(linear, rows[linear.in_source])
            yield Projection(linear, call, count)

    def step(self, tokens: int, backward: bool = False, forms: Collection[str] = ()) -> list[Workload]:
        """Prefill or training on about so many tokens, in sequences as long as the model allows."""
        batch, length, source_length = self._batch(tokens)
        calls: list[Workload] = []
        for heads in self._heads():
            queries = source_length if heads.in_source else length
            call = self._attention(heads, batch, queries, source_length if heads.cross else queries)
            keys = self.source if self.source and (heads.in_source or heads.cross) else self.length
            calls += _prefill_forms(call, heads, () if keys.is_fixed else forms)
        for linear in self._linears():
            calls += self._product_forms(
                linear, batch * (source_length if linear.in_source else length), forms
            )
        if "loss" in forms and backward and (head := self.vocabulary):
            calls.append(
                Loss(
                    tokens=batch * length,
                    width=head.k,
                    vocabulary=head.n,
                    tied=head.transposed,
                    bias=head.bias,
                    dtype=self.dtype,
                )
            )
        return [replace(call, backward=backward) for call in calls]

    def decoding_step(
        self, batch: int, context: int, forms: Collection[str] = (), page_sizes: Collection[int] = PAGE_SIZES
    ) -> list[Workload]:
        """One new token for each of `batch` sequences, whose caches hold up to `context`."""
        if not self.decodes:
            return []
        calls: list[Workload] = []
        for heads in self._heads():
            if heads.cross and self.source:
                call = self._attention(heads, batch, 1, self.source.within(context))
                calls.append(replace(call, uneven=not self.source.is_fixed))
            elif not heads.in_source:
                call = self._attention(heads, batch, 1, min(context, heads.chunk or context))
                calls += _decoding_forms(call, heads, forms, page_sizes)
        for linear in self._linears():
            calls += [] if linear.in_source else self._product_forms(linear, batch, forms)
        return calls

    def _batch(self, tokens: int) -> tuple[int, int, int]:
        """How many sequences, and their length here and in the source."""
        length, source_length = self.length.within(tokens), self.source.within(tokens) if self.source else 0
        return max(1, tokens // max(length, source_length)), length, source_length

    def _heads(self) -> list[Heads]:
        return [part for part in self.parts if isinstance(part, Heads)]

    def _linears(self) -> dict[Linear, int]:
        linears = {part: count for part, count in self.parts.items() if isinstance(part, Linear)}
        return linears | ({self.vocabulary: 1} if self.vocabulary else {})

    def _attention(self, heads: Heads, batch: int, queries: int, keys: int) -> Attention:
        return Attention(
            batch=batch,
            queries=queries,
            keys=keys,
            heads=heads.heads,
            kv_heads=heads.kv_heads,
            dim=heads.dim,
            value_dim=None if heads.value_dim == heads.dim else heads.value_dim,
            causal=heads.causal and queries > 1,
            window=heads.window if heads.window and heads.window < keys else None,
            radius=heads.radius if heads.radius and heads.radius < keys - 1 else None,
            documents=tuple(range(0, keys, heads.chunk)) if heads.chunk and heads.chunk < keys else (),
            soft_cap=heads.soft_cap,
            sinks=heads.sinks,
            bias=heads.bias,
            alibi=heads.alibi,
            dtype=self.dtype,
        )

    def _product(self, linear: Linear, rows: int) -> Matmul:
        """The usual call, which fuses the activation and the bias before it."""
        call = Matmul(m=rows, n=linear.n, k=linear.k, transposed=linear.transposed, dtype=self.dtype)
        if linear.experts:
            return replace(call, m=rows * linear.experts_per_token, groups=linear.experts)
        if linear.activation is None or (linear.gated and linear.bias):  # `gated_matmul` takes no bias.
            return call
        # `jax.nn.gelu` is the tanh form unless told otherwise, and most programs leave it so.
        activation = linear.activation.removeprefix("exact_")
        return replace(call, activation=activation, gated=linear.gated, bias=linear.bias)

    def _product_forms(self, linear: Linear, rows: int, forms: Collection[str]) -> list[Workload]:
        usual = self._product(linear, rows)
        bare = replace(usual, activation=None, gated=False, bias=False)
        plain = [bare]
        calls: list[Workload] = [usual, bare] if "unfused" in forms else [usual]
        if "joined" in forms and (linear.joined or linear.gated):
            plain.append(replace(bare, n=linear.joined or 2 * linear.n))
            calls.append(plain[-1])
        if "fused" in forms and not (linear.experts or linear.transposed):
            if usual.activation:
                calls.append(replace(usual, activation=linear.activation))
            else:
                calls += [replace(call, bias=linear.bias) for call in plain]
            if linear.residual:
                calls.append(replace(bare, bias=linear.bias, residual=True))
        if "experts" in forms and linear.experts and linear.activation:
            layer = Experts(
                tokens=rows,
                width=linear.k,
                hidden=linear.n,
                experts=linear.experts,
                top_k=linear.experts_per_token,
                activation=linear.activation.removeprefix("exact_"),
                gated=linear.gated,
                bias=linear.bias,
                dtype=self.dtype,
            )
            calls.append(layer)
        if "float32_logits" in forms and linear == self.vocabulary and self.dtype != "float32":
            calls.append(replace(bare, out_dtype="float32"))
        return calls


def _prefill_forms(call: Attention, heads: Heads, forms: Collection[str]) -> Iterator[Attention]:
    yield call
    if "packed" in forms and not (heads.cross or call.documents):
        yield replace(call, documents=(0, call.keys // 2))
    if "padded" in forms:
        yield replace(call, uneven=True)


def _decoding_forms(
    call: Attention, heads: Heads, forms: Collection[str], page_sizes: Collection[int]
) -> Iterator[Attention]:
    call = replace(call, uneven=call.keys > 1)
    yield call
    # Where positions are traced, a window stays in the problem even if the cache is no longer than it.
    call = replace(call, window=heads.window)
    if "offset" in forms and call.keys > 1:
        yield call
        yield replace(call, causal=True, offset_only=True)
    if heads.latent:
        call = replace(call, kv_heads=1, dim=heads.latent[0], value_dim=heads.latent[1])
    if "paged" in forms and not call.bias:  # `paged_attention` takes none.
        for size in page_sizes:
            yield replace(call, page_size=size, keys=-(-call.keys // size) * size, latent=bool(heads.latent))
