"""From the block statistics of a chunk's logits to its losses, and to the gradient of the logits."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.problem import Arrays


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    soft_cap: float | None
    z_loss: float
    label_smoothing: float
    takes_any_label: bool = False
    """Whether a label past the vocabulary has a logit of 0, in place of giving NaN."""


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """This device's share of it."""

    size: int
    mesh_axes: tuple[str, ...]

    @property
    def whole(self) -> int:
        return self.size * lax.axis_size(self.mesh_axes) if self.mesh_axes else self.size

    def own(self, labels: jax.Array) -> jax.Array:
        """The columns of `labels`, or -1 where this device has none."""
        columns = labels - lax.axis_index(self.mesh_axes) * self.size if self.mesh_axes else labels
        return jnp.where((columns >= 0) & (columns < self.size), columns, -1)

    def highest(self, x: jax.Array) -> jax.Array:
        return lax.pmax(x, self.mesh_axes) if self.mesh_axes else x

    def total(self, x: Any) -> Any:
        return lax.psum(x, self.mesh_axes) if self.mesh_axes else x


class Softmax:
    """Logits enter only by their distance from the row's maximum, so a large common part costs no digits."""

    def __init__(
        self, objective: Objective, vocabulary: Vocabulary, logits: Arrays, labels: jax.Array, block: int
    ) -> None:
        self._objective, self._vocabulary, self._logits, self._labels = objective, vocabulary, logits, labels
        self._block = block
        self._row_max = vocabulary.highest(logits["block_max"].max(0))
        gaps = logits["block_max"] - self._row_max
        self._block_scales = jnp.exp(gaps)
        sums = [(self._block_scales * logits["block_sum"]).sum(0), logits["label_logit"]]
        if objective.label_smoothing:
            counts = jnp.minimum(vocabulary.size - block * jnp.arange(gaps.shape[0]), block)
            sums.append((logits["remainder_sum"] + counts[:, None] * gaps).sum(0))
        self._row_sum, self._label_logit, *self._gap_sum = vocabulary.total(jnp.stack(sums))

    @property
    def log_sum_exp(self) -> jax.Array:
        return self._row_max + jnp.log(self._row_sum)

    @property
    def losses(self) -> jax.Array:
        smoothing, target = self._objective.label_smoothing, self._label_logit - self._row_max
        if smoothing:
            target = (1 - smoothing) * target + smoothing * self._gap_sum[0] / self._vocabulary.whole
        losses = jnp.log(self._row_sum) - target
        if self._objective.z_loss:
            losses += self._objective.z_loss * jnp.square(self.log_sum_exp)
        return self._by_label(losses)

    def gradient(self, d_losses: jax.Array, d_log_sum_exp: jax.Array) -> jax.Array:
        """That of the logits before the soft cap."""
        objective, logits, d_losses = self._objective, self._logits, self._by_label(d_losses)
        remainders = logits["remainders"][0].astype(d_losses.dtype)
        columns, smoothing = remainders.shape[1], objective.label_smoothing

        def spread(by_block: jax.Array) -> jax.Array:
            return jnp.repeat(by_block.T, self._block, axis=1)[:, :columns]

        d_exponentials = self._d_sum(d_losses, d_log_sum_exp) / self._row_sum
        others = jnp.exp(remainders) * spread(self._block_scales * d_exponentials)
        # The label's own term nearly cancels, so it takes the logit that was never rounded.
        own = jnp.exp(self._label_logit - self._row_max) * d_exponentials - (1 - smoothing) * d_losses
        if smoothing:
            uniform = smoothing * d_losses / self._vocabulary.whole
            others, own = others - uniform[:, None], own - uniform
        if objective.soft_cap:
            others *= self._slope(remainders + spread(logits["block_max"]))
            own *= self._slope(self._label_logit)
        is_label = jnp.arange(columns) == self._vocabulary.own(self._labels)[:, None]
        is_active = self.is_active(d_losses, d_log_sum_exp)
        return jnp.where(is_active[:, None], jnp.where(is_label, own[:, None], others), 0)

    def factored_gradient(
        self, d_losses: jax.Array, d_log_sum_exp: jax.Array, exponentials: jax.Array, reference: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The same as a factor for each row, times the `exponentials` with only the labels' changed."""
        d_losses, is_active = self._by_label(d_losses), self.is_active(d_losses, d_log_sum_exp)
        # The label's term is divided by it. Where its terms cancel, it is no more exact than this anyway.
        d_sum, least = self._d_sum(d_losses, d_log_sum_exp), 2**-24 * abs(d_losses)
        d_sum = jnp.where(abs(d_sum) < least, least, d_sum)
        total = self._row_sum * jnp.exp(self._row_max - reference)
        own = (jnp.exp(self._label_logit - self._row_max) / self._row_sum - d_losses / d_sum) * total
        tokens, columns = exponentials.shape[1:]
        labels = self._vocabulary.own(self._labels)
        place = exponentials.at[0, jnp.arange(tokens), jnp.where(is_active & (labels >= 0), labels, columns)]
        changed = place.set(own.astype(exponentials.dtype), mode="drop", unique_indices=True)
        return jnp.where(is_active, d_sum / total, 0), changed

    def is_active(self, d_losses: jax.Array, d_log_sum_exp: jax.Array) -> jax.Array:
        """Which rows have a gradient. The others may hold NaN in x."""
        return (self._by_label(d_losses) != 0) | (d_log_sum_exp != 0)

    def _d_sum(self, d_losses: jax.Array, d_log_sum_exp: jax.Array) -> jax.Array:
        """All that flows into the log-sum-exp."""
        d_sum, z_loss = d_losses + d_log_sum_exp, self._objective.z_loss
        return d_sum + 2 * z_loss * self.log_sum_exp * d_losses if z_loss else d_sum

    def _by_label(self, x: jax.Array) -> jax.Array:
        if not self._objective.takes_any_label:
            x = jnp.where(self._labels < self._vocabulary.whole, x, jnp.nan)
        return jnp.where(self._labels < 0, 0, x)

    def _slope(self, capped: jax.Array) -> jax.Array:
        assert self._objective.soft_cap
        return jnp.maximum(1 - jnp.square(capped / self._objective.soft_cap), 0)
