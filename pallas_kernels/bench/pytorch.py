"""Runs a peer that is written in PyTorch on JAX's arrays, in this process, so that one clock times both."""

import dataclasses
import importlib
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core.peer import Peer
from pallas_kernels.core.workload import Inputs, Workload


@dataclasses.dataclass(frozen=True)
class Launched:
    """Results that the device may still be computing."""

    tensors: Inputs

    def block_until_ready(self) -> None:
        importlib.import_module("torch").cuda.synchronize()

    def arrays(self) -> Inputs:
        dense = {name: x.detach().contiguous() for name, x in self.tensors.items()}
        self.block_until_ready()
        return {name: jnp.from_dlpack(x) for name, x in dense.items()}


class Program:
    """What `Workload.program` is to a peer in JAX. Only `__call__` is timed."""

    def __init__(self, peer: Peer, call: Workload) -> None:
        assert peer.torch_layout is not None
        self._torch, self._forward, self._call = importlib.import_module("torch"), peer.forward, call
        importlib.import_module(str(peer.needs))
        self._layout = (
            jax.jit(peer.torch_layout, static_argnums=0).lower(call, call.abstract_inputs()).compile()
        )

    def tensors(self, inputs: Inputs) -> Inputs:
        arrays = jax.block_until_ready(self._layout(inputs))
        tensors = {name: self._torch.from_dlpack(x) for name, x in arrays.items()}
        for name, x in tensors.items():
            x.requires_grad_(self._call.backward and name != "cotangent" and x.is_floating_point())
        return tensors

    def __call__(self, tensors: Inputs) -> Launched:
        out: Any = self._forward(self._call, tensors)
        varied = {f"d_{name}": x for name, x in tensors.items() if x.requires_grad}
        # CUPTI lists kernels by the thread that launched them, which would mix up the calls of a burst.
        with self._torch.autograd.set_multithreading_enabled(False):
            gradients = (
                self._torch.autograd.grad(out, [*varied.values()], tensors["cotangent"]) if varied else ()
            )
        return Launched({"out": out, **dict(zip(varied, gradients, strict=True))})
