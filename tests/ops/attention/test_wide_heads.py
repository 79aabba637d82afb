"""Head dims past 256, whose blocks of scores pass between matmul kernels."""

import jax
import numpy as np
import pytest

from tests.ops.attention import test_conformance as conformance
from tests.ops.attention.harness import Case, inputs, ints, named, normal
from tests.ops.attention.test_hopper import choices, training_step
from tests.ops.attention.test_trained_numbers import CAUSAL, Hard, common_parts
from tests.support import offline

BLOCKS = {name: {"block_q": 256, "block_k": 256} for name in ("forward", "backward")}
CASES = {
    "common-parts": Hard(common_parts(260, 260, 2, kv_heads=1, dim=512) | CAUSAL),
    "options": Case(
        inputs(2, 270, 280, heads=1, dim=264, value_dim=64)
        | {"bias": normal((1, 1, 270, 280)), "sinks": normal((1,)), "logits_soft_cap": 5.0}
        | {
            "key_value_seq_lengths": ints(280, 100),
            "query_seq_lengths": ints(9, 270),
            "return_residual": True,
        }
    ),
    "mods-dropout-float16": Case(
        inputs(1, 70, dim=320, dtype=np.float16)
        | {"score_mod": conformance.bent, "is_causal": True, "scale": np.array(0.05, np.float32)}
        | {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0), "reproducible": True}
    ),
}


@pytest.mark.parametrize("implementation", [named("hopper", slow=True), named("ampere", slow=True)])
@pytest.mark.parametrize("name", CASES)
def test_they_are_as_accurate_as_plain_attention(name, implementation):
    CASES[name].check(implementation, config=BLOCKS)


def test_two_blocks_of_keys_are_joined():
    Case(inputs(1, 24, 264, heads=1, dim=264, value_dim=8)).check("hopper", config=BLOCKS)


def test_they_are_the_default_for_16_bits():
    assert [choice.kernel.name for choice in choices(dim=512)] == ["hopper/Wide"] * 2


def test_a_table_is_refused_with_the_reason():
    step = training_step(heads=4, dim=512, score_mod=conformance.relative_bias, implementation="hopper")
    with pytest.raises(ValueError, match="past head dim 256 it takes no score_mod with tables"):
        offline.lower_for(*step)


def test_few_queries_are_refused_with_the_reason():
    with pytest.raises(ValueError, match="past head dim 256 it takes more than 16 queries, not 16"):
        offline.lower_for(*training_step(16, heads=4, dim=512, implementation="hopper"))


@pytest.mark.slow
@pytest.mark.cuda_plugin
def test_memory_is_linear_in_the_length():
    def temporary_bytes(tokens):
        report = offline.compile_for_gpu(*training_step(tokens, dim=512, is_causal=True))
        return report.compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(65536) < 4 * temporary_bytes(16384)
