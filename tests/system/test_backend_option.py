"""Whatever loads a model can be told its back end, and says which one ran."""

import json
from pathlib import Path

import pytest
import torch
from processes import ANY_PORTS, ENVIRONMENT, serving, vla
from tiny_models import save_text_model
from vla_envs.conveyor.simulator import Conveyor

from vla_runtime import DecodeError, InputError, TextGenerator, compare_runs, run_rollout
from vla_runtime.backends.choose import cpu_lanes
from vla_runtime.cli.main import main
from vla_runtime.server.config import make_config
from vla_runtime.server.loading import load_texts

RELEASED = Path(__file__).parents[1] / "support" / "released"
FASTEST = "torch" if cpu_lanes(torch.device("cpu"), torch.float32) is None else "cpu"
CHOICES = {
    "--backend auto": FASTEST,
    f"--backend {FASTEST}": FASTEST,
    "--backend torch": "torch",
    "--portable": "torch",
    "--portable --backend torch": "torch",
}
SHORT_ROLLOUT = f"rollout --env {__name__}:ShortConveyor --episodes 1 --no-pictures"

pytestmark = pytest.mark.usefixtures("scratch_folder")


class ShortConveyor(Conveyor):
    """Its episodes end after a few chunks."""

    def reset(self, seed, task=None):
        super().reset(seed, task)
        self.ticks_left = 20

    def send_action(self, action):
        super().send_action(action)
        self.ticks_left -= 1

    def outcome(self):
        return "missed" if self.ticks_left <= 0 else None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text"))


@pytest.fixture
def printed(capsys):
    def run(command):
        capsys.readouterr()
        assert main([*command.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_generate_names_its_back_end_and_each_writes_the_same(model, printed):
    results = {flags: printed(f"generate hi --model {model} --max-tokens 9 --device cpu {flags}") for flags in CHOICES}
    assert {flags: result["backend"] for flags, result in results.items()} == CHOICES
    (tokens,) = {tuple(result["token_ids"]) for result in results.values()}
    assert len(set(tokens)) > 3


def test_the_cuda_back_end_can_be_tried_on_a_cpu(model, printed, monkeypatch):
    pytest.importorskip("triton")
    command = f"generate hi --model {model} --raw --max-tokens 3 --device cpu"
    # Triton reads this when it is imported, so the command needs an interpreter of its own.
    monkeypatch.setitem(ENVIRONMENT, "TRITON_INTERPRET", "1")
    result = json.loads(vla(*command.split(), "--backend", "cuda", "--json"))
    assert (result["backend"], result["token_ids"]) == ("cuda", printed(command)["token_ids"])


def test_a_rollout_names_its_back_end_and_each_sends_the_same_actions(printed):
    reports = {flags: printed(f"{SHORT_ROLLOUT} --clock virtual --device cpu {flags}") for flags in CHOICES}
    assert {flags: report["backend"] for flags, report in reports.items()} == CHOICES
    assert all(report["chunks"] and not report["faults"] for report in reports.values())
    assert len({report["actions_sha256"] for report in reports.values()}) == 1
    compared = compare_runs(reports["--backend auto"]["out"], reports["--backend torch"]["out"])
    assert compared["differing_settings"].get("backend") == (["cpu", "torch"] if FASTEST == "cpu" else None)


def test_the_back_end_reaches_an_engine_in_a_child_process(printed, forked_children):
    assert printed(f"{SHORT_ROLLOUT} --device cpu --backend torch")["backend"] == "torch"


def test_each_served_policy_tells_its_robots_its_own_back_end(printed):
    Path("serve.toml").write_text(
        'backend = "torch"\n[policies]\nplain.ref = "reference"\nfast = {ref = "reference", backend = "auto"}'
    )
    with serving("--config", "serve.toml", "--device", "cpu", *ANY_PORTS) as process:
        for name, backend in ("plain", "torch"), ("fast", FASTEST):
            assert printed(f"{SHORT_ROLLOUT} --server {process.ready['bind']} --policy {name}")["backend"] == backend


@pytest.mark.parametrize(
    ("setting", "keywords", "backend"),
    [
        ("", {}, FASTEST),
        ('backend = "torch"', {}, "torch"),
        ("portable = true", {}, "torch"),
        ('backend = "torch"', {"backend": FASTEST}, FASTEST),
        ('backend = "cpu"', {"portable": True}, "torch"),
        ("portable = true", {"backend": FASTEST}, FASTEST),
    ],
)
def test_a_served_model_and_its_drafter_follow_the_file_unless_a_keyword_differs(model, setting, keywords, backend):
    Path("serve.toml").write_text(f'{setting}\n[models.chat]\nref = "{model}"\ndraft = "{model}"\ndevice = "cpu"')
    tokens = load_texts(make_config("serve.toml", keywords), lambda: None, 1)["chat"].runner.tokens
    assert (tokens.model.backend, tokens.speculator.model.model.backend) == (backend, backend)


def test_a_model_with_its_own_back_end_overrides_either_form_of_the_default():
    Path("serve.toml").write_text('portable = true\n[models]\na.ref = "a"\nb = {ref = "b", backend = "cpu"}')
    assert [model.wanted_backend for model in make_config("serve.toml", {}).models.values()] == ["torch", "cpu"]


@pytest.mark.parametrize("command", ["generate hi --model m", "rollout --clock virtual", "serve --model m", "serve"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend metal", "invalid choice"),
        ("--portable --backend cpu", "portable means the torch back end"),
        ("--backend cuda --device cpu", "needs an NVIDIA GPU"),
        ("--backend cpu --dtype bfloat16", "runs float32"),
    ],
)
def test_a_back_end_that_cannot_run_is_refused_in_a_line_or_two(command, flags, message, capfd, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("vla_runtime.server.loading.set_threads", lambda settings: None)
    ports = [*ANY_PORTS[2 * ("--model" in command) :]] if command.startswith("serve") else []
    try:
        status = main([*command.split(), *flags.split(), *ports])
    except SystemExit as exit:
        status = exit.code
    out, errors = capfd.readouterr()
    assert (status, out) == (2, "")
    assert message in errors
    assert len(errors.splitlines()) <= 2


def test_the_python_api_refuses_a_back_end_that_it_cannot_use(model):
    with pytest.raises(DecodeError, match="backend must be one of auto, torch, cpu, cuda"):
        TextGenerator(model, backend="metal")
    with pytest.raises(DecodeError, match="int8 weights need the cpu back end"):
        TextGenerator(model, device="cpu", dtype="int8", backend="torch")
    with pytest.raises(InputError, match="set by `vla serve`"):
        run_rollout(server="127.0.0.1:1", backend="torch")


def test_a_report_that_names_no_back_end_does_not_differ_in_it(printed, capsys):
    new = printed("rollout --clock virtual --episodes 1 --seed 1 --latency-ms 100 --no-pictures")["out"]
    old = str(RELEASED / "rollout")
    for pair in (old, new), (new, old):
        compared = compare_runs(*pair)
        assert compared["differing_settings"].keys() == {"engine"}
        assert compared["success"]["paired_seeds"] == 1
    assert main(["compare", old, new]) == 0
    assert "success" in capsys.readouterr().out
