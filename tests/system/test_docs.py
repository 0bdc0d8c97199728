"""The manual's Python examples run, its commands parse, its samples load, and its links lead somewhere."""

import argparse
import json
import re
import shlex
from pathlib import Path

import forks
import pytest
from tiny_models import save_text_model
from vla_policies.vlm.manifest import Manifest

from vla_runtime.cli.main import make_parser
from vla_runtime.common import tables
from vla_runtime.server.config import make_config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    return [code for page in pages for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


def spans(pages=PAGES):
    """The pieces of code within sentences and tables."""
    prose = (re.sub(r"```.*?```", "", page.read_text(), flags=re.S) for page in pages)
    return [span for text in prose for span in re.findall(r"`([^`]+)`", text)]


def flags(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks("python", [page])], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, request):
    save_text_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder of that name wins over the hub
    for code in blocks("python", [page]):
        if "127.0.0.1:5570" in code:
            code = code.replace("127.0.0.1:5570", request.getfixturevalue("endpoint"))
        if "127.0.0.1:8000" in code and "FleetClient" in code:
            code = code.replace("127.0.0.1:8000", request.getfixturevalue("engine_process").ready["http"])
        (tmp_path / "still.py").write_text(code)
        assert forks.exit_status("still.py", cwd=tmp_path) == 0


def test_every_command_is_one_that_vla_takes():
    lines = [line for code in blocks("sh") for line in code.replace("\\\n", " ").splitlines()]
    lines += [span for span in spans() if " --" in span and "--help" not in span]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if re.match("(launch/)?vla ", line)]
    assert len(commands) > 30
    parser = make_parser()
    for arguments in commands:
        assert "run" in parser.parse_args(arguments)


def test_every_option_in_a_sentence_exists():
    named = {span.split()[0] for span in spans() if span.startswith("--")}
    assert len(named) > 20
    ours = {flag for flag in named if "." not in flag}  # LeRobot's and openpi's options have dots.
    assert ours - set(flags(make_parser())) == set()


def test_the_samples_load(tmp_path):
    [config] = blocks("toml")
    (tmp_path / "serve.toml").write_text(config)
    assert len(make_config(tmp_path / "serve.toml", {}).gateways) == 1
    [manifest] = blocks("json", [ROOT / "docs/extending.md"])
    assert tables.build(Manifest, json.loads(manifest)).family == "vlm"


def test_the_architecture_names_files_that_exist():
    files = [span for span in spans([ROOT / "docs/architecture.md"]) if re.fullmatch(r"\w+/[\w/]+\.py", span)]
    assert files
    assert [file for file in files if not (ROOT / "vla_runtime" / file).exists()] == []


def test_the_source_names_pages_that_exist():
    patterns = ("launch/*", "vla_runtime/**/*.py", "policies/**/*.py", "envs/**/*.py")
    texts = (file.read_text() for pattern in patterns for file in ROOT.glob(pattern))
    named = {page for text in texts for page in re.findall(r"docs/[\w-]+\.md", text)}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
