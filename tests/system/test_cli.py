"""The `vla` command, in real processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from PIL import Image
from processes import COMMAND, ENVIRONMENT, heed_signals, vla
from tiny_models import save_text_model

from vla_runtime.cli.main import main

TOYS = ["--policy", "toys:Clockwork", "--env", "toys:ShortRail"]


pytestmark = pytest.mark.usefixtures("scratch_folder")


def test_the_main_job_on_the_wall_clock():
    report = json.loads(vla("rollout", "--episodes", "1", "--task", "Put the RED block in the left bin.", "--json"))
    assert (report["episodes"], report["faults"], report["complete"]) == (1, 0, True)
    assert report["tokens_per_pass"] > 4
    assert 0 < report["first_step_latency_ms"]["p50"] < report["chunk_latency_ms"]["p50"]
    folder = Path(report["out"])
    assert json.loads((folder / "report.json").read_text()) == report
    with Image.open(folder / "rollout.gif") as gif, Image.open(folder / "timeline.png") as timeline:
        assert gif.n_frames > 10
        assert timeline.width > 500


def test_added_latency_and_a_policy_that_prints():
    report = json.loads(
        vla("rollout", *TOYS, "--policy", "toys:Chatty", "--episodes", "2", "--latency-ms", "70", "--json")
    )
    assert report["chunk_latency_ms"]["p50"] >= 70
    assert report["tokens_per_pass"] is None


def test_each_run_has_its_own_folder_and_a_summary(capsys):
    for _ in range(2):
        assert main(["rollout", *TOYS, "--clock", "virtual", "--no-pictures"]) == 0
    assert "100% (95%: 57% to 100%)\noutcomes         5 success" in capsys.readouterr().out
    assert len(list(Path("outputs").glob("*/report.json"))) == 2


def test_a_delay_too_long_for_the_chunk_is_pointed_out(caplog):
    slow = "--env", "toys:Rail", "--clock", "virtual", "--latency-ms", "500"
    assert main(["rollout", *TOYS, *slow, "--no-pictures"]) == 0
    assert "15 ticks, and a chunk has 16 steps" in caplog.text


@pytest.mark.parametrize(
    ("victim", "sent", "status", "message"),
    [
        ("robot", signal.SIGINT, 130, "Interrupted"),
        ("robot", signal.SIGTERM, 130, "Interrupted"),
        ("robot", signal.SIGHUP, 130, "Interrupted"),
        ("robot", signal.SIGKILL, -9, None),
        ("engine", signal.SIGKILL, 1, "engine process died"),
        ("engine", signal.SIGSTOP, 1, "has not answered"),
    ],
)
def test_however_a_run_ends_no_child_is_left(victim, sent, status, message):
    command = [*COMMAND, "rollout", *TOYS, "--episodes", "500", "--out", "run"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT, preexec_fn=heed_signals) as robot:
        try:
            assert "episode 1" in robot.stderr.readline()
            (engine,) = robot.children()
            (robot if victim == "robot" else engine).send_signal(sent)
            errors = robot.communicate(timeout=120)[1]  # the engine shares this pipe, so it has ended too
        finally:
            if robot.poll() is None:
                for process in (*robot.children(), robot):
                    process.kill()
    assert robot.returncode == status
    if message is not None:
        assert not engine.is_running()
        assert message in errors
        assert "Traceback" not in errors
        report = json.loads(Path("run/report.json").read_text())
        assert report["episodes"] >= 1
        assert report["complete"] is False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rollout --policy nope", "Unknown policy 'nope'"),
        ("rollout --clock virtual --policy .", "no vla_policy.json"),
        ("rollout --clock virtual --policy nowhere:make", "Cannot import"),
        ("rollout --clock virtual --policy toys:Rail", "not a policy"),
        ("rollout --clock virtual --policy toys:Clockwork", "does not fit this robot"),
        ("rollout --env json:loads", "Cannot call"),
        ("rollout --clock virtual --policy ~nobody-at-all/x", "There is no folder"),
        ("rollout --env nope", "Unknown env 'nope'"),
        ("rollout --env toys:Clockwork", "not a simulator"),
        ("rollout --env toys:Nothing", "no function or class"),
        ("rollout --task=", "1 to 2000 characters"),
        ("rollout --task red,banana,left", "never learnt 'banana'"),
        ("rollout --task red", "one colour"),
        ("rollout --episodes 0", "episodes must be"),
        ("rollout --episodes many", "invalid int"),
        ("rollout --seed -1", "seed must be"),
        ("rollout --latency-ms nan", "latency-ms must be"),
        ("rollout --clock virtual --latency-ms 600", "every chunk would come too late"),
        ("rollout --speculation 999", "speculation must be"),
        ("rollout --clock virtual --device cuda:99", "'cuda:99' is not present"),
        ("rollout --clock virtual --dtype int3", "Unknown dtype"),
        ("rollout --out ..", "not empty"),
        (f"rollout --out {os.devnull}/run", "Cannot write"),
        ("generate hi --model ./no/such/model", "is not a folder"),
        ("generate hi --temperature -1", "temperature must be"),
        ("generate hi --max-tokens 0", "max_tokens must be"),
        ("generate hi --image no.png", "Cannot read the image no.png"),
        ("serve --model m --http 0.0.0.0:8000", "Set VLA_API_KEY, or pass --insecure"),
        ("serve --model m --http here", "not an address"),
        ("serve --model m --max-queue 0", "max_queue must be"),
        ("serve --model m --kv-cache-mb -1", "kv_cache_mb must be"),
        ("serve --bind 0.0.0.0:5570", "needs --keys"),
        ("serve --config no.toml", "Cannot read no.toml"),
        ("serve --keys .", "has no secret.key"),
        ("rollout --server 127.0.0.1:1 --clock virtual", "With --server"),
        ("rollout --server robots.invalid:5570", "needs --keys"),
        ("rollout --keys .", "need --server"),
        ("robot --task go", "robot is missing"),
        ("robot --robot probes:Probe", "needs a task"),
        ("robot --robot probes:Probe --task go --option lgo=1", "Did you mean 'log'"),
        ("robot --robot probes:Probe --task go --option log", "not KEY=VALUE"),
        ("robot --robot probes:Probe --task go --rate-hz 50", "runs at 30 Hz"),
        ("robot --robot toys:Clockwork --task go", "not a robot"),
        ("robot --robot lekiwi_client --task go", "remote_ip"),
        ("keys made ../up", "cannot name a robot"),
        ("bench load --spec-bench no.jsonl", "Cannot read no.jsonl"),
        ("train --effort 0", "effort must be"),
        ("bench delay --episodes 0", "episodes must be"),
        ("bench nope", "invalid choice"),
    ],
)
def test_a_mistake_is_named_in_a_line_or_two(arguments, message, capfd, forked_children):
    try:
        status = main(arguments.split())
    except SystemExit as exit:
        status = exit.code
    out, errors = capfd.readouterr()
    assert (status, out) == (2, "")
    assert message in errors
    assert len(errors.splitlines()) <= 2
    assert not Path("outputs").exists()


def test_generate_streams_the_text_that_json_reports(tmp_path, capsys):
    arguments = ["generate", "hello", "--model", save_text_model(tmp_path), "--max-tokens", "12"]
    capsys.readouterr()
    assert main([*arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result.keys() >= {"text", "token_ids", "finish_reason", "tokens_per_second", "tokens_per_pass"}
    assert main(arguments) == 0
    assert capsys.readouterr().out == result["text"] + "\n"


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("vla_runtime.cli.main, vla_runtime.rollout.run, vla_envs.conveyor.simulator", "torch"),
        ("vla_runtime.robot.run, vla_runtime.robot.conformance, vla_envs.hardware.lekiwi", "torch"),
        ("vla_runtime.text.generator, vla_runtime.server.api.app", "vla_runtime.contracts"),
        ("vla_runtime.engine.fleet, vla_runtime.server.loop", "transformers"),
    ],
)
def test_each_side_imports_only_its_own(modules, unwanted):
    code = f"import sys, {modules}; sys.exit({unwanted!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
