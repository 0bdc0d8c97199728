"""The shipped policy, through the engine."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from vla_envs.conveyor.simulator import Conveyor
from vla_policies.codecs.bins import BinCodec
from vla_policies.reference.policy import SHIPPED_CHECKPOINT, load

from vla_runtime import InputError, run_rollout
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.loading import load_policy
from vla_runtime.engine.policy import PolicyRunner


@pytest.fixture(scope="module")
def engine():
    return PolicyRunner(load())


def request_for(seed, prefix_steps=0, **changes):
    world = Conveyor()
    world.reset(seed)
    observation = replace(world.observe(), **changes)
    prefix = np.tile(observation.state[:5], (prefix_steps, 1))
    return ChunkRequest(request_id=seed, episode=0, tick=0, observation=observation, prefix=prefix)


def chunk(engine, request):
    pieces = engine.run(engine.open_session(request.observation.task), request)
    assert pieces[-1].fault is None
    return np.concatenate([piece.actions for piece in pieces])


@pytest.mark.parametrize("prefix_steps", [0, 6])
def test_the_chunk_is_that_of_transformers_generate(engine, prefix_steps):
    stock, request = load(), request_for(1, prefix_steps)
    forced = stock.codec.encode(request.prefix)
    with torch.inference_mode():
        forced_rows = stock.decoder.model.embed_tokens(torch.tensor(forced, dtype=torch.long))
        tokens = stock.decoder.generate(
            inputs_embeds=torch.cat([stock.prompt(request.observation), forced_rows])[None],
            max_new_tokens=80 - len(forced),
            prefix_allowed_tokens_fn=lambda _, ids: list(stock.codec.allowed(forced + ids.tolist())),
        )
    assert np.array_equal(chunk(engine, request), stock.codec.decode(tokens[0].tolist()))


def test_robots_in_one_batch_get_their_own_chunks_in_pieces(engine):
    requests = [request_for(seed, prefix_steps=seed) for seed in range(4)]
    alone = [chunk(engine, request) for request in requests]
    requests.append(request_for(4, images={}))
    pieces = {engine.open_session("red left"): [] for _ in requests}
    for session in pieces:
        engine.submit(session, request_for(99))
    engine.step()
    for session, request in zip(pieces, requests, strict=True):
        engine.submit(session, request)  # replaces the unfinished one
    while engine.busy:
        for session, piece in engine.step():
            pieces[session].append(piece)
    *good, (failed,) = pieces.values()
    assert "camera 'front'" in failed.fault
    for own, expected in zip(good, alone, strict=True):
        assert len(own) > 1
        assert np.array_equal(np.concatenate([piece.actions for piece in own]), expected)
    assert engine.tokens.model.pool.used_blocks == 0


def test_nan_inside_the_policy_is_a_fault_and_no_pose():
    policy = load()
    policy.network.prompter.fuse[0].bias.data[0] = torch.nan
    engine = PolicyRunner(policy)
    (piece,) = engine.run(engine.open_session("red left"), request_for(0))
    assert "NaN" in piece.fault
    assert len(piece.actions) == 0


def test_case_spacing_and_a_full_stop_change_nothing(engine):
    plain = chunk(engine, request_for(0, task="put the red block in the left bin"))
    assert np.array_equal(plain, chunk(engine, request_for(0, task="  Put the RED\u00a0block\tin  the left bin. ")))


@pytest.mark.parametrize(
    ("task", "message"),
    [("fetch the red Banana", "never learnt 'fetch', 'banana'"), ("...", "0 words"), ("red " * 33, "33")],
)
def test_an_instruction_that_it_cannot_follow_is_named(engine, task, message):
    with pytest.raises(InputError, match=message):
        engine.open_session(task)


def rollout(tmp_path_factory, **options):
    return run_rollout(
        clock="virtual", episodes=8, device="cpu", pictures=False, out=tmp_path_factory.mktemp("run"), **options
    )


@pytest.mark.parametrize("latency_ms", [0, 200])
def test_it_succeeds_and_speculation_changes_only_the_passes(tmp_path_factory, latency_ms):
    fast, again = (rollout(tmp_path_factory, latency_ms=latency_ms) for _ in range(2))
    plain = rollout(tmp_path_factory, latency_ms=latency_ms, speculation="off")
    assert fast | {"out": None} == again | {"out": None}
    assert fast["actions_sha256"] == plain["actions_sha256"]
    assert (fast["success_rate"], fast["starved_tick_rate"], plain["tokens_per_pass"]) == (1, 0, 1)
    assert fast["tokens_per_pass"] > 4  # the planner gives up passes where rows cost more than they save
    assert rollout(tmp_path_factory, latency_ms=latency_ms, speculation=12)["tokens_per_pass"] > 5


def test_stop_and_go_works_only_without_delay(tmp_path_factory):
    assert rollout(tmp_path_factory, execution="sync")["success_rate"] == 1
    assert rollout(tmp_path_factory, execution="sync", latency_ms=200)["success_rate"] < 0.6


def test_the_shipped_checkpoint_of_version_1_gives_the_same_chunk_as_version_2(engine, tmp_path):
    assert json.loads((SHIPPED_CHECKPOINT / "vla_policy.json").read_text())["format_version"] == 1
    load().config.save(shutil.copytree(SHIPPED_CHECKPOINT, tmp_path / "copy"))
    assert json.loads((tmp_path / "copy/vla_policy.json").read_text())["format_version"] == 2
    assert np.array_equal(chunk(PolicyRunner(load(tmp_path / "copy")), request_for(0)), chunk(engine, request_for(0)))


def test_bins_round_trip_and_refuse_another_axis_token():
    codec, actions = BinCodec([-1, 0], [1, 5], 256, 3), np.array([[-1, 5], [0.3, 2.2], [1, 0]])
    assert (abs(codec.decode(codec.encode(actions)) - actions) <= codec.grid.width / 2).all()
    assert codec.encode(np.array([[-9, 9]])) == [0, 511]
    with pytest.raises(ValueError, match="bins"):
        codec.decode([300, 300])


def test_the_weights_are_small_enough_to_ship():
    assert (SHIPPED_CHECKPOINT / "model.safetensors").stat().st_size < 20e6


def test_a_manifest_saved_by_notepad_reads_the_same(tmp_path):
    manifest = shutil.copytree(SHIPPED_CHECKPOINT, tmp_path / "copy") / "vla_policy.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_policy(str(manifest.parent)).config == load().config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "format_version is 4, and this release reads 1, 2 and 3"),
        ({"format_version": 2}, "camera"),
        ({"image_shape": [72]}, "height and width"),
        ({"action_high": [-9] * 5}, "low and high"),
        ({"family": "os:abort"}, "not installed"),
        ({"hidden": 64}, "Cannot load the weights"),
        ({"hiden": 128}, "hiden"),
        ({"action_low": [0.0]}, "action_low"),
        ({"state_std": "wide"}, "state_std"),
        ({"bins": "256"}, "bins"),
    ],
)
def test_a_wrong_manifest_is_refused(tmp_path, change, message):
    manifest = shutil.copytree(SHIPPED_CHECKPOINT, tmp_path / "copy") / "vla_policy.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load_policy(str(manifest.parent))


def test_truncated_weights_are_refused(tmp_path):
    weights = shutil.copytree(SHIPPED_CHECKPOINT, tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100_000])
    with pytest.raises(InputError, match="Cannot load the weights"):
        load_policy(str(weights.parent))
