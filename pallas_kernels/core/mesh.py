"""The mesh that arrays live on, and how they move over its explicit axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from pallas_kernels.core import compat


def mesh_of(types: Sequence[Any]) -> AbstractMesh:
    """The mesh that these abstract values live on, which may be empty."""
    current = jax.sharding.get_abstract_mesh()
    meshes = (each.sharding.mesh for each in types if not each.sharding.mesh.empty)
    return current if current.manual_axes else next(meshes, current)


def resharded(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    x = _on_mesh(x, sharding.mesh.abstract_mesh)
    return x if jax.typeof(x).sharding == sharding else jax.reshard(x, sharding)


def replicated_like(indices: jax.Array) -> NamedSharding | None:
    """A gather's `out_sharding`, which JAX cannot infer if a `vmap` over an explicit axis maps only these."""
    sharding = jax.typeof(indices).sharding
    return sharding.update(spec=jax.P()) if sharding.mesh.explicit_axes else None


def left_to_compiler[T](fn: Callable[..., T], out_sharding: Any, *operands: Any) -> T:
    """`fn(*operands)`, with the compiler in charge of the explicit axes that would make JAX refuse it."""
    mesh = mesh_of([jax.typeof(x) for x in jax.tree.leaves(operands)])
    if not mesh.explicit_axes:
        return fn(*operands)
    placed = jax.tree.map(lambda each: NamedSharding(mesh, each.spec), out_sharding)
    operands = jax.tree.map(lambda x: _on_mesh(x, mesh), operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=placed)(*operands)


def _on_mesh(x: jax.Array, mesh: AbstractMesh) -> jax.Array:
    """Under a `vmap` over an explicit axis, replicates a traced array that is on no mesh.

    A reshard would send its cotangent back to the empty mesh, which lacks that axis. A reshape does not.
    """
    is_unplaced = isinstance(x, jax.core.Tracer) and jax.typeof(x).sharding.mesh.empty
    if not (is_unplaced and compat.mapped_mesh_axes()):
        return x
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.lax.reshape(x, x.shape, out_sharding=jax.P())
