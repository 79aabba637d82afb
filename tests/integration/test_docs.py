import re
from pathlib import Path

import jax
import pytest


@pytest.mark.parametrize("page", ["flax-and-sharding.md", "hardware.md", "implementations.md"])
def test_the_pages_code_runs(page):
    if jax.device_count() != 8 and page == "flax-and-sharding.md":
        pytest.skip("its mesh needs 8 devices")
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    code = "\n".join(re.findall("```python\n(.*?)```", text, re.DOTALL))
    assert "assert" in code
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        exec(code, {"__name__": "page"})
