"""`vla bench device`, small: on the CPU's own back end, and on the cuda back end under Triton's interpreter."""

import json
from dataclasses import replace

import pytest
import torch
from cuda_support import ONE_OF_EACH, needs_interpreter

from vla_runtime.backends.reference.ops import TorchOps
from vla_runtime.bench import bandwidth, device, device_models, device_policies
from vla_runtime.cli.main import main
from vla_runtime.errors import EngineError, InputError

pytestmark = pytest.mark.usefixtures("scratch_folder")
RELEASED_KEYS = {
    "exactness": {"dtype", "path", "plain_equals_transformers", "speculated_equals_plain", "host_waits_in_a_step"},
    "passes": {"sequences", "rows", "context", "ms", "portable_ms", "cache_mb"},
}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(bandwidth, "READ_BYTES", 2**20)
    monkeypatch.setattr(device_models, "ON_CPU", replace(device_models.ON_CPU, checked_tokens=10, timings=1, steps=3))


def bench(capsys, *options):
    assert not main(["bench", "device", "--shape", "tiny", "--device", "cpu", "--json", *options])
    return json.loads(capsys.readouterr().out)


def measure(**options):
    return device.measure(shape="tiny", device="cpu", on_progress=lambda *_: None, **options)


def test_it_checks_and_times_the_cpu(capsys):
    result = bench(capsys)
    assert result.keys() >= {"shape", "path", "portable_path", "limit", "machine"}
    assert all(result[table][0].keys() >= keys for table, keys in RELEASED_KEYS.items())
    assert result["portable_path"].startswith("torch back end")
    assert [(row["requests"], row["steps"]) for row in result["decoding"]] == [(1, 3), (32, 3)]
    drafts = [(row["head"], row["candidates"]) for row in result["heads"] if row["ratio"] > 0]
    assert drafts == [("eagle3", 8), ("eagle3", 16), ("eagle3", 32), ("dflash", 60)]
    # A token of the tiny shape has a key and a value of 64 floats in each of two layers, and blocks hold 16 tokens.
    tokens = [112, 112, 112, 128, 1008, 1120, 256]
    assert [row["cache_mb"] * 2**20 for row in result["passes"]] == [1024 * count for count in tokens]


def test_another_dtype_is_checked_beside_float32(capsys):
    result = bench(capsys, "--portable", "--dtype", "bfloat16")
    assert [row["dtype"] for row in result["exactness"]] == ["float32", "bfloat16"]
    assert {row["path"] for row in result["exactness"]} == {result["path"]} == {"torch back end, op by op"}


@needs_interpreter
def test_it_counts_the_cuda_back_ends_steps(capsys):
    result = bench(capsys, "--backend", "cuda")
    assert result["path"] == "cuda back end, interpreted"
    assert result["step_counts"] == [{"sequences": count} | ONE_OF_EACH for count in (1, 2)]
    assert result["exactness"][0]["host_waits_in_a_step"] == 1
    assert result["exactness"][0]["difference_from_torch"] > 0, "It compared the torch back end with itself."


@needs_interpreter
def test_it_refuses_to_time_torch_in_the_place_of_a_back_end_that_failed(monkeypatch):
    monkeypatch.setattr("vla_runtime.backends.cuda.ops.CudaOps.embed", None)
    with pytest.raises(EngineError, match="cuda back end did not pass its check"):
        measure(backend="cuda")


def test_a_fault_that_the_check_at_load_misses_is_an_error(monkeypatch):
    attend = TorchOps.attend
    monkeypatch.setattr(TorchOps, "attend", lambda ops, layer, qkv, window: attend(ops, layer, qkv, 50))
    with pytest.raises(EngineError, match="not exact on this device"):
        measure(portable=True)


@pytest.fixture
def policies_alone(monkeypatch):
    """One round of each contender, all in this process."""
    pytest.importorskip("lerobot")
    monkeypatch.setattr(device, "_measure_text", lambda *_: {})
    monkeypatch.setattr(device_policies, "in_own_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(device_policies, "ROUNDS", 1)
    monkeypatch.setattr(device_policies, "WARM_ROUNDS", 0)
    monkeypatch.setattr("vla_policies.lerobot.samples.TINY_FRAME", (64, 64))


def test_it_times_five_policies_beside_lerobot(capsys, monkeypatch, policies_alone):
    compiled = set()

    def note(function, mode):
        compiled.add(type(getattr(function, "__self__", function)).__name__)
        return function

    monkeypatch.setattr(torch, "compile", note)
    result = bench(capsys, "--policies", *device_policies.POLICIES, "--robots", "2")
    rows = {row["policy"]: row for row in result["policy_chunks"]}
    passes = {"act": 0, "diffusion": 100, "smolvla": 10, "pi0": 10, "pi05": 10}
    assert {kind: row["passes"] for kind, row in rows.items()} == passes
    assert [kind for kind, row in rows.items() if row["compiled_ms"] is None] == ["act"]
    assert compiled == {"DiffusionConditionalUnet1d", "VLAFlowMatching", "PI0Pytorch", "PI05Pytorch"}
    assert all("plain steps" in row["path"] for row in result["policy_loading"][1:]), "One fell back to LeRobot's."


@needs_interpreter
def test_it_counts_a_policys_waits_where_there_are_graphs(capsys, policies_alone):
    result = bench(capsys, "--policies", "diffusion", "--robots", "1", "--no-compile", "--backend", "cuda")
    (row,) = result["policy_chunks"]
    assert (row["waits"], row["compiled_ms"]) == (1, None)
    assert row["host_ms"] is not None


def test_more_robots_than_a_pass_holds_are_refused():
    with pytest.raises(InputError, match="1 to 64 robots, not 8 and 65"):
        measure(robots=[8, 65])
