"""Rewrites reference.json from Hugging Face's own implementation. It needs torch and transformers, not JAX.

python tests/examples/record_reference.py
"""

import json
from pathlib import Path

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
# The opening of "A Tale of Two Cities" by Charles Dickens, which is in the public domain.
TEXT = (
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of "
    "foolishness, it was the epoch of belief, it was the epoch of incredulity, it was the season of Light,"
)
NEW_TOKENS = 16


def record(name):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = model(tokens).logits[0].double()
        generated = model.generate(tokens, max_new_tokens=NEW_TOKENS, do_sample=False)[0, tokens.shape[1] :]
    best = logits.topk(3)
    return {
        "text": TEXT,
        "transformers": transformers.__version__,
        "tokens": tokens[0].tolist(),
        "generated": generated.tolist(),
        "best_tokens": best.indices.tolist(),
        "best_logits": best.values.round(decimals=5).tolist(),
        # Between them, these two depend on every logit.
        "log_sum_exp": logits.logsumexp(-1).round(decimals=5).tolist(),
        "mean": logits.mean(-1).round(decimals=5).tolist(),
    }


if __name__ == "__main__":
    entries = (f"{json.dumps(name)}: {json.dumps(record(name))}" for name in MODELS)
    Path(__file__).with_name("reference.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
