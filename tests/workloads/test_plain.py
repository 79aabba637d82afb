"""Sizes with no `model_type`."""

import pytest

from pallas_kernels.ops.attention.workload import Attention
from pallas_kernels.ops.matmul.workload import Matmul
from pallas_kernels.workloads.families import read_config

SIZES = {"hidden_size": 512, "num_attention_heads": 8}
DEEPSEEK_V3 = {
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
}
QWEN2_MOE = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "decoder_sparse_step": 1,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "vocab_size": 151936,
}


@pytest.mark.parametrize(
    ("config", "billions", "active_billions"),
    [(DEEPSEEK_V3, 671.0, 37.6), (QWEN2_MOE, 14.3, 2.7)],
)
def test_the_products_of_expert_models_add_up_to_their_parameters(config, billions, active_billions):
    model = read_config(config)
    total = active = model.vocabulary.n * model.vocabulary.k
    for each in model.projections(tokens=1):
        linear = each.linear
        size = each.count * linear.n * linear.k * (1 + linear.gated)
        total, active = total + size * (linear.experts or 1), active + size * linear.experts_per_token
    assert (round(total / 1e9, 1), round(active / 1e9, 1)) == (billions, active_billions)


@pytest.mark.parametrize(
    ("layout", "expert_layers"),
    [
        ({}, 7),
        ({"first_k_dense_replace": 1, "moe_layer_freq": 2}, 3),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [0, 1]}, 2),
        ({"moe_layers": [6], "interleave_moe_layer_step": 1}, 1),
        ({"expert_layer_period": 4, "expert_layer_offset": 3}, 1),
        ({"mlp_layer_types": ["dense"] * 2 + ["sparse"] * 5}, 5),
        ({"moe_layer_freq": [0] + [1] * 6}, 6),
    ],
)
def test_layers_without_experts_have_a_dense_mlp(layout, expert_layers):
    model = read_config(SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 7} | layout)
    counts = {each.linear.name: each.count for each in model.projections(tokens=1)}
    assert (counts["experts down"], counts.get("MLP down", 0)) == (expert_layers, 7 - expert_layers)


def test_two_sizes_are_a_causal_model_with_a_gated_mlp():
    assert list(dict.fromkeys(read_config(SIZES).step(64))) == [
        Attention(batch=1, queries=64, keys=64, heads=8, kv_heads=8, dim=64, causal=True),
        Matmul(m=64, n=512, k=512),
        Matmul(m=64, n=2048, k=512, gated=True, activation="silu"),
        Matmul(m=64, n=512, k=2048),
    ]


@pytest.mark.parametrize(
    ("more", "call"),
    [
        ({"attn_config": {"kv_n_heads": 2}}, Matmul(m=64, n=128, k=512)),
        ({"multi_query": True}, Matmul(m=64, n=64, k=512)),
        ({"multi_query": 1, "new_decoder_architecture": "false"}, Matmul(m=64, n=64, k=512)),
        (
            {"use_bidirectional_attention": "true"},
            Attention(batch=1, queries=64, keys=64, heads=8, kv_heads=8, dim=64),
        ),
        ({"ffn_config": {"moe_num_experts": 16, "moe_top_k": 4}}, Matmul(m=256, n=2048, k=512, groups=16)),
        ({"num_experts": 16, "num_experts_per_token": 2}, Matmul(m=128, n=2048, k=512, groups=16)),
        (
            {"d_ff": 96, "feed_forward_proj": "gated-gelu"},
            Matmul(m=64, n=96, k=512, gated=True, activation="gelu"),
        ),
        ({"vocab_size": 99, "tie_word_embeddings": True}, Matmul(m=64, n=99, k=512, transposed=True)),
        (
            {"sliding_window": 8, "n_positions": 32},
            Attention(batch=2, queries=32, keys=32, heads=8, kv_heads=8, dim=64, causal=True, window=8),
        ),
    ],
)
def test_sizes_go_by_any_of_their_usual_names(more, call):
    assert call in read_config(SIZES | more).step(64)


@pytest.mark.parametrize(
    ("name", "activation"),
    [("relu2", "relu2"), ("quick_gelu", "quick_gelu"), ("GeGLU", "gelu"), ("swiglu", "silu")],
)
def test_an_activation_is_read_by_its_name(name, activation):
    calls = read_config(SIZES | {"hidden_act": name}).step(64)
    assert Matmul(m=64, n=2048, k=512, gated=True, activation=activation) in calls


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match=r"activation_function must be one of .*silu.*, got 'mish'"):
        read_config(SIZES | {"activation_function": "mish"})
