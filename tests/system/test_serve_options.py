"""Options of `vla serve` that are given twice, or meet a config file."""

import pytest
from probes import SPEC
from processes import ANY_PORTS, serving
from stalls import fetch
from tiny_models import save_text_model
from toys import Rail

from vla_runtime import PolicyClient
from vla_runtime.cli.main import main
from vla_runtime.server.config import make_config

pytestmark = pytest.mark.usefixtures("scratch_folder")


@pytest.fixture
def configured(monkeypatch, tmp_path):
    """Gives the exit status of `vla serve`, and what it would have started with."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(arguments, file=None):
        made = []
        monkeypatch.setattr("vla_runtime.server.run.run_engine", lambda settings, *_: made.append(settings))
        if file is not None:
            (tmp_path / "serve.toml").write_text(file)
            arguments += " --config serve.toml"
        return main(["serve", *arguments.split()]), made[0] if made else None

    return run


def test_every_policy_and_every_model_is_served(tmp_path):
    models = [save_text_model(tmp_path / name) for name in "ab"]
    policies = "--policy", "probes:Stamper", "--policy", "toys:Clockwork"
    with serving(*policies, "--model", models[0], "--model", models[1], *ANY_PORTS) as process:
        assert process.ready["policies"] == ["probes:Stamper", "toys:Clockwork"]
        for spec in SPEC, Rail.spec:
            PolicyClient(process.ready["bind"], spec, "go").close()
        for model in models:
            assert fetch(process.ready["http"], "/v1/completions", {"model": model, "prompt": "a"})[0] == 200


@pytest.mark.parametrize(
    ("arguments", "file", "names"),
    [
        ("--policy a --policy b --policy a", None, ["a", "b"]),
        ("", 'policy = ["a", "b"]', ["a", "b"]),
        ("--policy a --policy b", '[policies.c]\nref = "x"', ["c", "a", "b"]),
        ("--policy a --policy b", 'policy = ["c", "d"]', ["a", "b"]),
        ("--policy=", None, ["reference"]),
    ],
)
def test_policies_add_up(configured, caplog, arguments, file, names):
    _, settings = configured(f"{arguments} --max-batch 3 --max-batch 3 --policy-option x=1 --policy-option y=2", file)
    assert list(settings.policies) == names
    for policy in settings.policies.values():
        assert (policy.max_batch, policy.policy_options) == (3, {"x": 1, "y": 2})
    assert not caplog.text


def test_python_takes_a_list_of_paths(tmp_path):
    assert [own.ref for own in make_config(None, {"model": [tmp_path, "b"]}).models.values()] == [str(tmp_path), "b"]


@pytest.mark.parametrize(
    ("first", "last", "flag"),
    [
        ("--bind 7001", "--bind 7002", "--bind"),
        ("--http 7001", "--http 7002", "--http"),
        ("--openpi 7001", "--openpi", "--openpi"),
        ("--groot 7001", "--groot 7002", "--groot"),
        ("--api-key sesame", "--api-key other", "--api-key"),
        ("--config a.toml", "--config b.toml", "--config"),
        ("--device cuda", "--device cpu", "--device"),
        ("--draft x", "--model m --draft y", "--draft"),
        ("--policy-option k=1", "--policy-option k=2", "--policy-option k"),
        ("--policy-option k.inner=1", "--policy-option k=2", "--policy-option k"),
    ],
)
def test_a_value_that_is_overridden_is_reported(configured, caplog, tmp_path, first, last, flag):
    (tmp_path / "b.toml").touch()
    assert configured(f"{first} {last}") == configured(last)
    assert caplog.messages == [f"{flag} is given with different values, and only the last one counts."]


@pytest.mark.parametrize(
    "arguments",
    [
        "--policy a --policy-option k=1 --policy b --policy-option k=2",
        "--policy a --device cpu --policy b --device cuda",
        "--model a --draft x --model b --draft y",
    ],
)
def test_values_that_were_meant_for_one_model_each_are_refused(configured, capsys, arguments):
    assert configured(arguments) == (2, None)
    assert "Give each its own in a --config file" in capsys.readouterr().err


@pytest.mark.parametrize(("arguments", "top"), [("--policy a", ""), ("", 'policy = "a"')])
def test_a_table_of_the_same_name_keeps_its_settings_or_is_reported(configured, caplog, arguments, top):
    _, settings = configured(arguments, f'{top}\n[policies.a]\nref = "a"\nspeculation = 4')
    assert (settings.policies["a"].speculation, caplog.text) == (4, "")
    _, settings = configured(arguments, f'{top}\n[policies.a]\nref = "other"\nspeculation = 4')
    assert (settings.policies["a"].ref, settings.policies["a"].speculation) == ("a", "auto")
    assert "[policies.a] is not served" in caplog.text
