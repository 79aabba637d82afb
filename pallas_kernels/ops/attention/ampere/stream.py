"""A tile's loop over its blocks, and the rings through which their operands arrive."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends.mosaic.ampere.thread_block import ThreadBlock
from pallas_kernels.backends.mosaic.ampere.tiles import Tile
from pallas_kernels.backends.mosaic.common import layouts
from pallas_kernels.backends.mosaic.common.indexing import Index, Ref, divide
from pallas_kernels.ops.attention.ampere.block import Block
from pallas_kernels.ops.attention.route import Route


@dataclasses.dataclass(frozen=True)
class Stream:
    """The blocks of a loop's steps, whose operands pass through rings in shared memory."""

    threads: ThreadBlock
    rings: dict[str, Ref]
    block: Callable[[jax.Array], Block]
    stop: Index
    fetch_one: Callable[[Block, str, Tile], None]

    def tile(self, name: str, step: Index) -> Tile:
        slots = self.rings[name].shape[0]
        return Tile.of(self.rings[name], divide(step, slots)[1] if slots > 1 else 0)

    def fetch(self, names: Iterable[str], step: Index) -> None:
        """Starts one group of copies, of those `names` that have a ring. Past the last step it is empty."""

        @pl.when(step < self.stop)
        def _() -> None:
            block = self.block(jnp.int32(step))
            for name in filter(self.rings.__contains__, names):
                self.fetch_one(block, name, self.tile(name, step))

        self.threads.commit()


@dataclasses.dataclass(frozen=True)
class KeysAndValues:
    """Their copies alternate, so that even with one stage each loads during the other's product."""

    stream: Stream
    keys: tuple[str, ...]
    values: tuple[str, ...]
    stages: int

    @property
    def in_flight(self) -> int:
        """The groups of copies that a wait leaves running."""
        return 2 * self.stages - 2

    def prefetch(self, first_step: Index) -> None:
        for group in range(self.in_flight + 1):
            self.stream.fetch(self.values if group % 2 else self.keys, first_step + group // 2)

    def wait_for_keys(self, step: Index) -> None:
        self.stream.threads.wait(self.in_flight)
        self.stream.fetch(self.values, step + self.stages - 1)

    def wait_for_values(self, step: Index) -> None:
        """The step's keys must have been read, as later ones take their slot."""
        self.stream.threads.wait(self.in_flight)
        self.stream.fetch(self.keys, step + self.stages)


def fold[T](route: Route, take_step: Callable[..., T], sums: T, repeats: int = 1) -> T:
    """Runs `sums = take_step(step, sums, partial=...)`, with `repeats` steps for each of the route's."""

    def turn(step: jax.Array, sums: T, *, partial: bool) -> T:
        return layouts.carried(take_step(step, layouts.carried(sums, layouts.MATRIX), partial=partial))

    sums = layouts.carried(sums)
    for start, stop, partial in route.loops():
        body = functools.partial(turn, partial=partial)
        sums = lax.fori_loop(jnp.int32(start * repeats), stop * repeats, body, sums)
    return layouts.carried(sums, layouts.MATRIX)
