"""The manual's Python examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import forks
import pytest
from tiny_models import save_text_model

from vla_runtime.cli.main import make_parser
from vla_runtime.server.config import make_config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, request):
    save_text_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder of that name wins over the hub
    for code in blocks(page, "python"):
        if "127.0.0.1:5570" in code:
            code = code.replace("127.0.0.1:5570", request.getfixturevalue("endpoint"))
        if "127.0.0.1:8000" in code and "FleetClient" in code:
            code = code.replace("127.0.0.1:8000", request.getfixturevalue("engine_process").ready["http"])
        (tmp_path / "still.py").write_text(code)
        assert forks.exit_status("still.py", cwd=tmp_path) == 0


def test_every_command_is_one_that_vla_takes():
    lines = (line for page in PAGES for code in blocks(page, "sh") for line in code.replace("\\\n", " ").splitlines())
    commands = [shlex.split(line, comments=True)[1:] for line in lines if re.match("(launch/)?vla ", line)]
    assert len(commands) > 30
    for arguments in commands:
        assert "run" in make_parser().parse_args(arguments)


def test_the_gateways_configurations_load(tmp_path):
    for code in blocks(ROOT / "docs/gateways.md", "toml"):
        (file := tmp_path / "serve.toml").write_text(code)
        assert len(make_config(file, {}).gateways) == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
