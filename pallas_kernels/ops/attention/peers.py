"""The same attention through other libraries, and yardsticks that do comparable work."""

import dataclasses
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core import compat
from pallas_kernels.core.padding import pad_to
from pallas_kernels.core.peer import Peer, import_tokamax, refuse, with_options
from pallas_kernels.core.workload import Inputs
from pallas_kernels.ops.attention import fa3
from pallas_kernels.ops.attention.workload import Attention, by_hand, contiguous


def _with_dense_mask(call: Attention) -> Attention:
    return dataclasses.replace(call, dense_mask=bool(call.documents))


def _options(call: Attention, inputs: Inputs) -> dict[str, Any]:
    """The arguments that `jax.nn.dot_product_attention` and tokamax have in common."""
    refuse(call, "sinks", "alibi", "table", "radius", "page_size", "cache_dtype")
    if call.looks_back and call.queries < call.keys:
        raise NotImplementedError("it has no query offset")
    return {
        **{name: inputs.get(name) for name in ("query", "key", "value", "bias", "mask")},
        "is_causal": call.looks_back,
        "key_value_seq_lengths": inputs.get("lengths"),
        "local_window_size": (call.window - 1, 0) if call.window else None,
    }


def _stock_attention(implementation: Any, call: Attention, inputs: Inputs) -> jax.Array:
    refuse(call, "soft_cap")
    return jax.nn.dot_product_attention(**_options(call, inputs), implementation=implementation)


def _cudnn_padded(call: Attention, inputs: Inputs) -> jax.Array:
    refuse(call, "bias", "documents")
    padded = {name: pad_to(inputs[name], 1, 8) for name in ("query", "key", "value")}
    # Under a causal mask no real query sees the padding, and cuDNN is faster without lengths.
    lengths = {} if call.looks_back else {"lengths": jnp.asarray(call.lengths)}
    return _stock_attention("cudnn", call, inputs | padded | lengths)[:, : call.queries]


def _cudnn_packed(call: Attention, inputs: Inputs) -> jax.Array:
    refuse(call, "soft_cap", "sinks", "alibi", "table", "bias", "window", "radius", "uneven", "page_size")
    if call.queries != call.keys:
        raise NotImplementedError("it needs as many queries as keys")
    cudnn = compat.cudnn_attention()
    starts = np.unique(np.array([0, *call.documents], np.int32))
    lengths = np.tile(np.diff(starts, append=call.keys).astype(np.int32), (call.batch, 1))
    # JAX joins the rows' offsets end to end, so a row must not close with the offset that opens the next.
    offsets = np.tile(np.append(starts, -1).astype(np.int32), (call.batch, 1))
    return cudnn.dot_product_attention(
        *(inputs[name] for name in ("query", "key", "value")),
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=call.dim**-0.5,
        mask_type=cudnn.MaskType.PADDING_CAUSAL if call.causal else cudnn.MaskType.PADDING,
    )


def _cudnn_paged(call: Attention, inputs: Inputs) -> jax.Array:
    refuse(call, "soft_cap", "sinks", "window", "cache_dtype", "alibi", "table", "latent", "prompts")
    if not call.page_size:
        raise NotImplementedError("the cache is not paged")
    if call.queries > 1:
        raise NotImplementedError("it has no query offset")
    cudnn, table = compat.cudnn_attention(), inputs["page_table"][:, None, :, None]
    return cudnn.paged_attention(
        *(inputs[name] for name in ("query", "key", "value")),
        jnp.full(call.batch, call.queries, jnp.int32),
        inputs["lengths"],
        table,
        table,
        scale=call.dim**-0.5,
        mask_type=cudnn.MaskType.PADDING,
    )


def _sdpa_layout(call: Attention, inputs: Inputs) -> Inputs:
    """Refuses what FlashAttention-2 lacks. Its layout in memory is ours, so the inputs stay as they are."""
    refuse(call, "soft_cap", "sinks", "alibi", "table", "bias", "uneven", "page_size", "cache_dtype")
    refuse(call, "window", "radius", "documents")
    if call.causal and call.queries != call.keys:
        raise NotImplementedError("it has no query offset")
    return inputs


def _flash_attention_2(call: Attention, tensors: Inputs) -> Any:
    nn = importlib.import_module("torch.nn")
    attention = importlib.import_module("torch.nn.attention")
    views = (tensors[name].transpose(1, 2) for name in ("query", "key", "value"))
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        out = nn.functional.scaled_dot_product_attention(
            *views, is_causal=call.causal, enable_gqa=call.heads > call.kv_heads
        )
    return out.transpose(1, 2)


def _fa3_forward_layout(call: Attention, inputs: Inputs) -> Inputs:
    """It has no pages. It takes a latent cache as values, and keys that hold only the other columns."""
    refuse(
        call, "backward", "sinks", "alibi", "table", "bias", "window", "radius", "documents", "cache_dtype"
    )
    inputs = contiguous(call, inputs)
    if not call.latent:
        return inputs
    query, split = inputs["query"], call.value_dim
    return inputs | {"qv": query[..., :split], "query": query[..., split:], "key": inputs["key"][..., split:]}


def _fa3_forward(call: Attention, tensors: Inputs) -> Any:
    return importlib.import_module("fa3_fwd_interface").flash_attn_with_kvcache(
        *(tensors[name] for name in ("query", "key", "value")),
        qv=tensors.get("qv"),
        cache_seqlens=tensors.get("lengths"),
        cu_seqlens_q=tensors.get("query_starts"),
        max_seqlen_q=call.queries if call.prompts else None,
        causal=call.looks_back,
        softcap=call.soft_cap or 0.0,
    )


def _tokamax(implementation: str, call: Attention, inputs: Inputs) -> jax.Array:
    options = _options(call, inputs) | {"logits_soft_cap": call.soft_cap}
    return import_tokamax().dot_product_attention(**options, implementation=implementation)


def _static_split(call: Attention, inputs: Inputs, implementation: str | None) -> jax.Array:
    if not call.prompts:
        raise NotImplementedError("the batch is not mixed")
    return call.by_parts(functools.partial(Attention.forward, implementation=implementation), inputs)


def _blocked(call: Attention, inputs: Inputs) -> jax.Array:
    return call.forward(inputs, "xla")


_cudnn, _xla = functools.partial(_stock_attention, "cudnn"), functools.partial(_stock_attention, "xla")
_mosaic, _triton = functools.partial(_tokamax, "mosaic"), functools.partial(_tokamax, "triton")
_plain = with_options(alibi=False, table=None, reproducible=False, page_size=None, latent=False, prompts=None)

PEERS = {
    "cudnn": Peer("cuDNN", _cudnn, _with_dense_mask, needs="cuda"),
    "cudnn-padded": Peer("cuDNN, padded by hand", _cudnn_padded, needs="cuda"),
    "cudnn-packed": Peer("cuDNN's packed layout (private API)", _cudnn_packed, needs="cuda"),
    "cudnn-paged": Peer("cuDNN's paged attention (private API)", _cudnn_paged, needs="cuda"),
    "cudnn-bf16": Peer(
        "cuDNN on a bf16 cache", _cudnn, with_options(cache_dtype=None), is_yardstick=True, needs="cuda"
    ),
    "xla": Peer("XLA", _xla, _with_dense_mask, autotunes=True),
    "xla-by-hand": Peer("XLA, written by hand", by_hand, autotunes=True),
    "fa2": Peer("FlashAttention-2", _flash_attention_2, needs="torch", torch_layout=_sdpa_layout),
    "fa3-fwd": Peer(
        "FlashAttention-3, without pages",
        _fa3_forward,
        needs="fa3_fwd_interface",
        torch_layout=_fa3_forward_layout,
    ),
    "fa3": Peer("FlashAttention-3", fa3.attend, needs=fa3.LIBRARY),
    "tokamax-mosaic": Peer("tokamax Mosaic", _mosaic, _with_dense_mask, needs="tokamax"),
    "tokamax-triton": Peer("tokamax Triton", _triton, _with_dense_mask, needs="tokamax"),
    "ours-plain": Peer("our plain case", Attention.forward, _plain, is_yardstick=True, is_ours=True),
    "ours-split": Peer(
        "our padded calls, with a static split", _static_split, is_yardstick=True, is_ours=True
    ),
    "ours-xla": Peer("our plain JAX", _blocked, is_yardstick=True),
}
