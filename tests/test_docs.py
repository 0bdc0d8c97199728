"""The manual's Python examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import save_text_model

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {page.name: code for page in PAGES if (code := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, request):
    save_text_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder of that name wins over the hub
    for code in EXAMPLES[page]:
        if "127.0.0.1:5570" in code:
            code = code.replace("127.0.0.1:5570", request.getfixturevalue("endpoint"))
        (tmp_path / "still.py").write_text(code)
        done = subprocess.run([sys.executable, "still.py"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
