import re
from pathlib import Path

import jax
import pytest

import pallas_kernels as pk

ROOT = Path(__file__).parents[2]
PAGES = [
    *("../README", "accelerate", "attention", "decoding", "implementations", "matmul"),
    *("experts", "loss"),
    pytest.param("flax-and-sharding", marks=pytest.mark.nnx),
]


@pytest.mark.parametrize("page", PAGES)
def test_the_pages_code_runs(page):
    if jax.device_count() != 8 and page in ("experts", "flax-and-sharding"):
        pytest.skip("its mesh needs 8 devices")
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall("```python\n(.*?)```", text, re.DOTALL))
    assert "assert" in code
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        exec(code, {"__name__": "page"})


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"`pk\.(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert set(listed) == set(pk.__all__)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / file if file else page).read_text(encoding="utf-8")
        headings = [re.sub(r"[^\w -]", "", line).lower() for line in re.findall("(?m)^#+ (.*)", text)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings]
