"""`vla train drafter`, at sizes at which a tiny target's head still learns something."""

import json
import signal

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import save_text_model

from vla_runtime import DecodeError, InputError, TextGenerator, run_rollout, train_drafter
from vla_runtime.cli.main import main
from vla_runtime.server.config import make_config
from vla_runtime.training import fitting, samples, text_source
from vla_runtime.training.prompts import read_prompts


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # With smaller weights than usual its next token depends mostly on the last few, which a head can learn in seconds.
    return save_text_model(
        tmp_path_factory.mktemp("target") / "tiny", initializer_range=0.05, max_position_embeddings=160
    )


@pytest.fixture
def small_runs(monkeypatch):
    monkeypatch.setattr(text_source, "TOGETHER", 16)
    monkeypatch.setattr(text_source, "MADE_UP_TOKENS", 8)
    monkeypatch.setattr(text_source, "ANSWER_TOKENS", 40)
    monkeypatch.setattr(fitting, "BATCH_TOKENS", 256)
    monkeypatch.setattr(signal, "signal", lambda *_: None)


@pytest.mark.usefixtures("small_runs")
def test_a_text_models_head_speeds_it_up_on_unseen_prompts_and_changes_no_token(model, tmp_path, capsys):
    head = tmp_path / "head"
    assert (
        main(["train", "drafter", "--model", model, "--out", str(head), "--tokens", "3000", "--epochs", "2", "--json"])
        == 0
    )
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert "collecting: 100/100" in printed.err
    assert report["acceptance"] > 0.3, "By chance, one of its four first guesses among 257 tokens is seldom right."
    assert sorted(file.name for file in head.iterdir()) == ["config.json", "model.safetensors"]
    generator = TextGenerator(model, draft=str(head))
    plain, *drafted = (generator.generate("Hello", max_tokens=60, speculation=own) for own in ("off", "auto", 8))
    assert [completion.token_ids for completion in drafted] == [plain.token_ids] * 2
    assert drafted[1].tokens_per_pass > 1.15
    other = save_text_model(tmp_path / "other", hidden_size=32)
    with pytest.raises(DecodeError, match=r"was made for .*tiny .*, but .*other has"):
        TextGenerator(other, draft=str(head))


@pytest.mark.usefixtures("small_runs")
def test_an_interrupted_run_carries_on_and_stays_under_its_limit(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fitting, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(samples, "SHARD_TOKENS", 300)
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(f"Question {number}" for number in range(80)))
    options = {"model": model, "prompts": prompts, "epochs": 1, "max_disk_gb": 0.0026}
    sizes = []

    def run(out, stop_at=None):
        steps = []

        def on_progress(stage, done, total):
            sizes.append(sum(file.stat().st_size for file in out.rglob("*") if file.is_file()))
            if (stage, done) == stop_at:
                raise KeyboardInterrupt
            steps.extend([done] * (stage == "training"))

        return train_drafter(**options, out=out, on_progress=on_progress) and steps

    all_steps = run(tmp_path / "whole")
    assert "The disk's limit holds only" in caplog.text
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "cut", ("training", 3))
    with pytest.raises(InputError, match="unfinished run with another seed"):
        train_drafter(**options, out=tmp_path / "cut", seed=1)
    assert run(tmp_path / "cut") == all_steps[3:]
    whole, cut = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "cut"))
    assert all(torch.equal(whole[name], cut[name]) for name in whole)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "early", ("collecting", 50))
    saved = {file: file.read_bytes() for file in (tmp_path / "early").rglob("0*.safetensors")}
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "early", ("training", 1))
    assert saved and all(file.read_bytes() == data for file, data in saved.items())
    kept = [tuple(sample.tokens.tolist()) for sample in samples.SampleStore(tmp_path / "early/unfinished/samples")]
    assert len(kept) == len(set(kept))
    assert 1.5e6 < max(sizes) < 2.6e6


def test_a_policys_head_learns_on_rollouts_and_changes_no_action(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("vla_runtime.training.policy_source.HELD_OUT_EPISODES", 1)
    report = train_drafter(policy="reference", out=tmp_path / "head", tokens=800, epochs=1)
    assert report["held_out_tokens"] > 100 and report["acceptance"] > 0
    options = {"episodes": 1, "clock": "virtual", "latency_ms": 100, "pictures": False}
    plain = run_rollout(**options, out=tmp_path / "plain")
    drafted = run_rollout(**options, draft=tmp_path / "head", out=tmp_path / "drafted")
    assert (drafted["actions_sha256"], drafted["settings"]["engine"][-11:]) == (plain["actions_sha256"], "with a head")
    assert "failed" not in caplog.text and "torch back end" not in caplog.text
    with pytest.raises(InputError, match="reference-flow writes no tokens"):
        run_rollout("reference-flow", **options, draft=tmp_path / "head", out=tmp_path / "flow")


def test_a_servers_draft_is_its_models_if_it_has_any_and_else_its_policies():
    alone = make_config(None, {"policy": "p", "draft": "head"})
    beside = make_config(None, {"policy": "p", "model": "m", "draft": "head"})
    assert (alone.policies["p"].draft, beside.policies["p"].draft, beside.models["m"].draft) == ("head", None, "head")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_are_read_however_they_were_saved(tmp_path, encoding):
    conversation = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    lines = [
        '"Café?"',
        "",
        '{"prompt": "Café?"}',
        json.dumps({"messages": [*conversation, {"role": "assistant", "content": "So."}]}),
    ]
    (file := tmp_path / "prompts.JSONL").write_bytes("\r\n".join(lines).encode(encoding))
    assert read_prompts(file) == [[{"role": "user", "content": "Café?"}], conversation]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "either --model or --policy"),
        ({"model": "m", "dataset": "d"}, "--dataset is for a policy"),
        ({"policy": "p", "prompts": "f"}, "--prompts is for a text model"),
        ({"policy": "p", "dataset": "d", "env": "e"}, "either --dataset or --env"),
        ({"model": "m", "tokens": 0}, "tokens must be a whole number"),
        ({"model": "m", "max_disk_gb": float("nan")}, "max-disk-gb must be above 0"),
        ({"model": "m", "prompts": "bad.jsonl"}, "Line 2 of bad.jsonl"),
        ({"model": "m", "out": "."}, "is not empty"),
        ({"policy": "reference-flow"}, "writes no tokens"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(options, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.jsonl").write_text('"fine"\n{"prompt": 3}')
    with pytest.raises(InputError, match=words):
        train_drafter(**options)
    assert [file.name for file in tmp_path.iterdir()] == ["bad.jsonl"]
