"""The paths of the Triton attention kernels that the conformance suite's default configs may not take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.ops.attention import test_caches
from tests.ops.attention.harness import Case, inputs, ints, normal
from tests.support import offline

pytestmark = pytest.mark.triton

CACHES = {name: case for name, (case, _) in (test_caches.CORE | test_caches.MORE).items()}
del CACHES["int4-in-groups"]
SPLITS = {"ragged": 4, "speculative-pages": 2, "fp8-behind-a-mask": 2, "every-side-operand": 2}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in test_caches.CORE)) for name in CACHES]
)
def test_decoding_and_caches(name):
    CACHES[name].check("triton", block_k=32, key_splits=SPLITS.get(name, 1))


def test_a_group_shared_out_and_wide_heads_in_two_sweeps():
    case = Case(inputs(1, 70, heads=4, kv_heads=1, dim=192, value_dim=128) | {"is_causal": True})
    case.check("triton", config={"backward": {"group_splits": 2, "key_sweeps": 2, "tile_k": 32}})


@pytest.mark.quick
def test_float32_with_a_traced_scale_and_a_bias_of_keys():
    options = {"scale": np.array(0.2, np.float32), "bias": normal((2, 1, 1, 50)), "precision": "highest"}
    case = Case(
        inputs(2, 50, heads=1, dim=16, dtype=np.float32) | options | {"query_seq_lengths": ints(50, 9)}
    )
    case.check("triton", config={"backward": {"tile_q": 16, "block_k": 32}})


def test_a_mask_mod_whose_dense_mask_pallas_cannot_address_is_refused():
    def attend(x, ids):
        return pk.flash_attention(
            x, x, x, mask_mod=lambda b, h, q, k: ids[q ^ k] > 0, implementation="triton"
        )

    x, ids = jax.ShapeDtypeStruct((1, 2**16, 1, 16), jnp.bfloat16), jax.ShapeDtypeStruct((2**16,), jnp.int32)
    with pytest.raises(ValueError, match="cannot address mask"):
        offline.lower_for(attend, x, ids, chip="A100")
