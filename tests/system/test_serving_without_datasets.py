"""A LeRobot policy is served on a computer that has no dataset or video library."""

import subprocess
import sys

import pytest

pytest.importorskip("lerobot")

import tiny_lerobot as tiny

# With None in sys.modules an import fails, and find_spec finds nothing, as if the package were not installed.
PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(["datasets", "av", "torchcodec", "pandas", "jsonlines"]))

import tiny_lerobot as tiny
import vla_runtime.server.run
from lerobot_cases import Robots
from vla_runtime import InputError, inspect_policy
from vla_runtime.cli.main import main
from vla_runtime.engine.loading import load_policy
from vla_runtime.recording.recorder import Recorder

scratch, *folders = sys.argv[1:]
with tiny.small_gemma():
    for folder in folders:
        assert not inspect_policy(folder)["problems"]
        policy = load_policy(folder)
        requests = [tiny.random_request(policy.spec, 1)]
        print(Robots(policy, requests).chunks(requests)[0].shape)
try:
    Recorder(f"{scratch}/recording", None, False)
except InputError as error:
    print(error)
main(["train", "--dataset", scratch, "--out", f"{scratch}/trained"])
"""


def test_policies_run_without_them_and_recording_and_training_ask_for_them(tmp_path):
    folders = [
        tiny.save_act(tmp_path / "act", cameras={}, scene=2),
        tiny.save_diffusion(tmp_path / "diffusion", cameras={}, scene=2),
        tiny.save_smolvla(tmp_path / "smolvla"),
        tiny.save_pi(tmp_path / "pi05", "pi05"),
    ]
    program = f"import sys; sys.path[:] = {sys.path!r}\n{PROGRAM}"
    done = subprocess.run([sys.executable, "-c", program, tmp_path, *folders], capture_output=True, text=True)
    assert done.stdout.splitlines()[:4] == ["(12, 3)", "(15, 3)", "(12, 3)", "(12, 3)"], done.stderr
    assert 'pip install ".[lerobot]"' in done.stdout
    assert 'pip install ".[lerobot]"' in done.stderr
