"""Each benchmark runs, at a size at which its timings mean nothing."""

import json
from pathlib import Path

import pytest
from processes import serving, vla
from tiny_models import save_text_model

from vla_runtime import InputError
from vla_runtime.bench import device
from vla_runtime.bench.prompts import read_spec_bench
from vla_runtime.bench.text_contenders import OURS, Contender

pytestmark = pytest.mark.usefixtures("scratch_folder")


def test_bench_actions():
    result = json.loads(vla("bench", "actions", "--episodes", "1", "--depths", "4", "--json"))
    assert [row["identical_to_plain"] for row in result["exactness"]] == [1, 1]
    plain, shallow, auto = (row["tokens_per_pass"] for row in result["latency"][:3])
    assert plain == 1 < shallow < auto
    assert all(row["chunks_equal_to_transformers"] == row["chunks"] for row in result["latency"])
    assert result["machine"]["torch"]


def test_bench_delay():
    result = json.loads(vla("bench", "delay", "--episodes", "3", "--delays-ms", "200", "--json"))
    success = {point["mode"]: point["success_rate"] for point in result["points"]}
    assert success["async with prefix"] == 1 > success["sync"]
    assert all(row["success_rate"] < 0.5 for row in result["spoilt_inputs"])
    assert (Path(result["out"]) / "delay.png").is_file()


def test_bench_text(tmp_path):
    model = save_text_model(tmp_path / "model", max_position_embeddings=256)
    sizes = "--prompts", "1", "--max-tokens", "8", "--concurrent", "2", "--out", "run"
    with serving("--model", model, "--http", "127.0.0.1:0") as peer:
        table = vla("bench", "text", "--model", model, "--draft", model, "--peer-url", peer.ready["http"], *sizes)
    result = json.loads(Path("run/text.json").read_text())
    runs = [run for run in result["runs"] if run["dtype"] != "bfloat16"]
    assert [(run["prompts_equal_to_plain"], run["prompt_tokens"]) for run in runs] == [
        (1, runs[0]["prompt_tokens"])
    ] * 6
    assert [(row["group"], row["ratio"] > 0) for row in result["groups"]] == [("chat", True), ("together", True)]
    assert "prompt lookup" in table


def test_int8_weights_are_near_but_not_exact(tmp_path):
    model = save_text_model(tmp_path / "model", max_position_embeddings=256)
    quality = Contender(OURS, "int8", model, "lookup", "cpu").quality(["Hello", "Why?"], 40)
    assert (quality["same_choice"] > 0.8, 0 < quality["divergence_nats"] < 0.02) == (True, True)


def test_bench_device():
    result = device.measure(shape="tiny", device="cpu", report=lambda *_: None)
    assert [row["speculated_equals_plain"] for row in result["exactness"]] == [1]
    assert min(row["ms"] for row in result["passes"]) > 0 < result["limit"]["tokens_per_second"]


def test_bench_load(tmp_path):
    model = save_text_model(tmp_path / "model", max_position_embeddings=256)
    sizes = ["--loads", "1", "4", "--mix-loads", "2", "--depths", "2", "--requests", "2", "--max-tokens", "8", "--json"]
    result = json.loads(vla("bench", "load", "--model", model, "--draft", model, *sizes))
    assert {run["same_tokens"] for run in result["runs"]} == {1}
    accepted = {run["mode"]: sum(run["accepted"].values()) for run in result["runs"]}
    assert accepted["off"] == 0 < accepted["model 2"]
    assert [row["concurrent"] for row in result["planner"]] == [1, 4, 2]
    assert all(row["tokens_per_second"] > 0 for row in result["batch_of_16"])
    assert (Path(result["out"]) / "load.png").is_file()


def test_bench_fleet(tmp_path):
    model = save_text_model(tmp_path / "model", max_position_embeddings=8192)
    sizes = "--robots", "2", "--seconds", "1", "--minutes", "0.02", "--model", model, "--json"
    result = json.loads(vla("bench", "fleet", "--parts", "capacity", "overhead", "client", "endurance", *sizes))
    assert [(point["robots"], point["starved_tick_rate"] < 1) for point in result["points"]] == [(2, True)] * 2
    assert (
        min(result["overhead"][0]["p50_ms"], result["client"]["import_s"], result["endurance"]["tokens_per_second"]) > 0
    )
    assert (Path(result["out"]) / "fleet.png").is_file()


def test_bench_soak(tmp_path):
    model = save_text_model(tmp_path / "model", max_position_embeddings=256)
    last = json.loads(vla("bench", "soak", "--model", model, "--requests", "60", "--json"))["stages"][-1]
    assert (last["requests"], last["still_running"], last["cache_held_tokens"]) == (60, 0, 0)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_spec_bench_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    questions = [("math", "1+1?"), ("math", "2+2?"), ("writing", "Grüße\u2028!")]
    lines = [json.dumps({"category": kind, "turns": [text, "more"]}, ensure_ascii=False) for kind, text in questions]
    (file := tmp_path / "question.jsonl").write_text("\n".join(lines) + "\n\n", encoding, newline=newline)
    assert read_spec_bench(str(file)) == [("conversation", text) for text in ("1+1?", "Grüße\u2028!", "2+2?")]


@pytest.mark.parametrize("line", ["{", "[]", '{"turns": "a"}', '{"turns": []}', '{"turns": [1]}'])
def test_a_bad_line_of_a_spec_bench_file_is_named(tmp_path, line):
    (file := tmp_path / "question.jsonl").write_text('{"turns": ["a"]}\n' + line)
    with pytest.raises(InputError, match="Line 2"):
        read_spec_bench(str(file))
