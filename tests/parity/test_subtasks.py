"""Subtasks against transformers' PaliGemma, and the chunks that act on them against LeRobot's own."""

import importlib.util
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest

pytest.importorskip("lerobot")

import sentencepiece
import tiny_lerobot as tiny
import tiny_openpi
import torch
from cuda_support import needs_interpreter
from foreign import as_openpi, lab
from lerobot.configs import PreTrainedConfig
from lerobot.policies import prepare_observation_for_inference
from lerobot_cases import Case, Robots, assert_continues_as_lerobot, robot_for
from processes import eventually
from tiny_subtasks import (
    DARK,
    HEAD,
    LIGHT,
    TABLE,
    TASKS,
    PaliGemma,
    edit_weights,
    lessons,
    name_ending,
    request_in,
    save_pi05,
    with_task,
)
from verdicts import verdict
from vla_policies.denoising import noise_seed
from vla_policies.lerobot import family, types
from vla_policies.pi.network import PiSenses
from websockets.sync.client import connect

from vla_runtime import InputError, inspect_policy
from vla_runtime.engine.loading import load_policy
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.models import checks, flow
from vla_runtime.models.denoiser import Denoiser
from vla_runtime.models.reader import NO_PRODUCT
from vla_runtime.models.subtasks import Sight, SightedObservation

ON = {"subtask": True}
DROID = {"setup": "pi05_droid"}


@pytest.fixture(scope="module")
def pi05(tmp_path_factory):
    folder, tokenizer, paligemma = save_pi05(tmp_path_factory.mktemp("pi05"))
    spec = family.describe(folder).spec
    with tiny.small_gemma():
        original = tiny.Original(folder)
    return SimpleNamespace(folder=folder, spec=spec, tokenizer=tokenizer, paligemma=paligemma, original=original)


def load(folder, backend="torch", dtype=torch.float32, **options):
    with tiny.small_gemma():
        return load_policy(str(folder), options, engine_backend=backend, engine_max_batch=4, dtype=dtype)


def three_robots(spec):
    kinds = [(False, TASKS[0], 0), (True, TASKS[1], 2), (True, TASKS[0], 0)]
    return [
        replace(request_in(light, spec, 32, 3, robot, task), prefix=np.full((delay, 3), 2.0))
        for robot, (light, task, delay) in enumerate(kinds)
    ]


def assert_writes_and_acts_as_the_originals(pi05, policy, requests, pieces):
    for request, piece in zip(requests, pieces, strict=True):
        theirs = pi05.paligemma.generate(request.observation, f"Task: {request.observation.task}. Subtask: ")
        assert (piece.fault, piece.subtask) == (None, pi05.tokenizer.decode(theirs[:-1]))
        case = Case(pi05.folder, policy, pi05.original)
        assert_continues_as_lerobot(case, with_task(request, piece.subtask), piece.actions)


@pytest.mark.parametrize(("backend", "speculation"), [("torch", 8), ("cpu", "auto")])
def test_the_text_is_paligemmas_and_the_actions_are_lerobots_given_that_text(pi05, backend, speculation):
    policy = load(pi05.folder, backend, subtask="wait", subtask_every_s=0)
    requests = three_robots(pi05.spec)
    robots = Robots(policy, requests, speculation)
    assert robots.engine.subtasks.runner.tokens.model.backend == backend
    pieces = robots.ask(requests)
    assert [piece.subtask for piece in pieces] == [DARK, LIGHT, LIGHT]
    assert_writes_and_acts_as_the_originals(pi05, policy, requests, pieces)
    # Now the last subtasks are drafts: two wrong ones, and a right one.
    later = [request_in(light, pi05.spec, 32, 40, robot) for robot, light in enumerate((True, False, True))]
    pieces = robots.ask(later)
    assert [piece.subtask for piece in pieces] == [LIGHT, DARK, LIGHT]
    assert_writes_and_acts_as_the_originals(pi05, policy, later, pieces)


@needs_interpreter
def test_the_cuda_back_end_writes_alike(pi05, monkeypatch):
    """Other tests have the chunks and the checks at load, which would take the interpreter half a minute here."""
    monkeypatch.setattr(checks, "backend_problem", lambda *_: None)
    monkeypatch.setattr(flow, "_probe", lambda *_: torch.ones(1, 1))
    monkeypatch.setattr(Denoiser, "_record", lambda _: None)
    request = request_in(False, pi05.spec, 32)
    robots = Robots(load(pi05.folder, "cuda", **ON), [request], 8)
    (session,) = robots.sessions
    session.subtasks.draft = pi05.tokenizer.encode("go ut")[1:]
    robots.engine.submit(session, request)
    while session.last_job.is_held:
        robots.engine.step()
    tokens = robots.engine.subtasks.runner.tokens
    assert (tokens.model.backend, session.last_job.subtask, tokens.rounds) == ("cuda", DARK, 2)


def test_images_are_encoded_once_and_an_unchanged_subtask_takes_one_pass(pi05, monkeypatch):
    policy = load(pi05.folder, subtask=True, subtask_every_s=0)
    runner = PolicyRunner(policy)
    runner.plan_repeatably()
    encoded = []
    encode = PiSenses.encode
    monkeypatch.setattr(PiSenses, "encode", lambda *given: encoded.append(len(given[1])) or encode(*given))
    session = runner.open_session(TASKS[0], robot_for(request_in(False, pi05.spec, 32)))
    said = []
    rounds = []
    for tick, light in enumerate([False] * 6 + [True] * 2):
        before = runner.subtasks.runner.tokens.rounds
        said += [piece.subtask for piece in runner.run(session, request_in(light, pi05.spec, 32, tick))]
        rounds.append(runner.subtasks.runner.tokens.rounds - before)
    assert encoded == [1] * 8
    assert said == [DARK] * 7 + [LIGHT]
    assert rounds[0] > 3
    assert rounds[5] == rounds[7] == 1


def test_a_batch_may_hold_frames_that_are_encoded_and_frames_that_are_not(pi05):
    policy = load(pi05.folder, **ON)
    requests = three_robots(pi05.spec)
    seen = SightedObservation(**vars(requests[1].observation), sight=Sight())
    policy.subtask_writer.prompt(seen)
    blinded = replace(seen, images={name: 0 * image for name, image in seen.images.items()})
    mixed = [requests[0], replace(requests[1], observation=blinded), requests[2]]
    ours, expected = (policy.predict_batch(own, [policy.new_memory() for _ in own]) for own in (mixed, requests))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_a_chunk_waits_for_no_more_than_one_layer_of_another_robots_text(pi05, backend, monkeypatch):
    monkeypatch.setattr("vla_runtime.engine.subtasks.TEXT_TURN_S", 1e-9)
    first, second, _ = requests = three_robots(pi05.spec)
    robots = Robots(load(pi05.folder, backend, **ON), requests, "off")
    robots.ask([first, None, None])
    engine = robots.engine
    tokens = engine.subtasks.runner.tokens
    rounds = tokens.rounds
    engine.submit(robots.sessions[1], second)
    assert engine.step() == engine.step() == []  # These are the vision pass, and the prefill's first layer.
    engine.submit(robots.sessions[0], first)
    ((session, piece),) = engine.step()
    assert (session, piece.subtask, tokens.rounds) == (robots.sessions[0], DARK, rounds)
    assert_writes_and_acts_as_the_originals(pi05, engine.policy, [second], robots.ask([None] * 3)[1:2])
    # A robot that leaves in the middle of a pass leaves nothing behind.
    engine.submit(robots.sessions[2], requests[2])
    assert engine.step() == engine.step() == []
    engine.cancel(robots.sessions[2])
    while engine.propose(0) is not None:
        assert engine.step() == []
    assert tokens.model.pool.used_blocks == 0


def test_a_text_that_begins_in_the_middle_of_a_batch_leaves_its_relative_actions_alone(pi05):
    policy = load(pi05.folder, subtask=True, subtask_prompt="{task}|{state}\\n")
    ours, other, _ = three_robots(pi05.spec)
    begun = policy.begin([ours], [policy.new_memory()])
    prompt = policy.subtask_writer.prompt(replace(other.observation, task="a_{state}"))
    Case(pi05.folder, policy, pi05.original).assert_is_lerobots(policy.denoiser.plainly(begun)[0], ours)
    bins = pi05.original.batch(other.observation)["task"][0].partition("State: ")[2].partition(";")[0]
    assert prompt.token_ids == pi05.tokenizer.encode(f"a {{state}}|{bins}\n")


def test_with_the_option_off_nothing_is_loaded_for_it_and_with_it_on_the_network_is_the_same(pi05):
    off, on = load(pi05.folder), load(pi05.folder, **ON)
    weights = off._network._parts.prefix.weights
    assert weights.head is weights.layers[-1].gate_up is NO_PRODUCT
    assert PolicyRunner(off).subtasks is None
    request = request_in(True, pi05.spec, 32)
    (plain,) = Robots(off, [request]).ask([with_task(request, LIGHT)])
    (speaking,) = Robots(on, [request]).ask([request])
    assert (plain.subtask, speaking.subtask) == (None, LIGHT)
    assert np.array_equal(plain.actions, speaking.actions)


@pytest.mark.parametrize(
    ("stored", "backend", "dtype"),
    [(torch.float16, "cpu", torch.float32), (torch.bfloat16, "torch", torch.bfloat16)],
    ids=str,
)
def test_weights_in_16_bits_write_the_same(pi05, tmp_path, caplog, stored, backend, dtype):
    folder = shutil.copytree(pi05.folder, tmp_path / "halved")
    edit_weights(folder, lambda weights: weights.update({name: own.to(stored) for name, own in weights.items()}))
    requests = three_robots(pi05.spec)
    pieces = Robots(load(folder, backend, dtype, **ON), requests).ask(requests)
    assert [piece.subtask for piece in pieces] == [DARK, LIGHT, LIGHT]
    assert "slower" not in caplog.text


@pytest.mark.parametrize(
    ("answer", "cause"),
    [("", "it is empty"), ("go<pad>", "'<pad>', which is no word")],
)
def test_a_text_that_is_no_instruction_is_a_fault(pi05, tmp_path, answer, cause):
    folder = shutil.copytree(pi05.folder, tmp_path / "other")
    request = request_in(True, pi05.spec, 32)
    PaliGemma(folder, 32, 8, pi05.tokenizer.encode, pi05.tokenizer.eos_token_id).teach(
        [(request.observation, "Task: tidy. Subtask: ", answer)]
    )
    (piece,) = Robots(load(folder, **ON), [request]).ask([request])
    assert cause in piece.fault
    assert (len(piece.actions), piece.subtask) == (0, None)


def test_a_task_or_a_subtask_that_lerobot_would_cut_short_is_refused(pi05):
    policy = load(pi05.folder, **ON)
    with pytest.raises(InputError, match="the policy reads 72"):
        policy.check_task("a" * 60)
    policy.subtask_writer.check_subtask("a" * 30)
    with pytest.raises(ValueError, match="the policy reads 72"):
        policy.subtask_writer.check_subtask("a" * 45)


def assert_refused(folder, cause, **options):
    with tiny.small_gemma():
        said = verdict(folder, **options)
    assert cause in said
    with pytest.raises(InputError) as caught:
        load(folder, **options)
    assert str(caught.value) == said


def test_a_checkpoint_that_cannot_write_is_refused_alike_by_inspect_and_the_loader(pi05, tmp_path):
    with tiny.small_gemma():
        found = inspect_policy(str(pi05.folder), **ON)
    assert (found["problems"], found["facts"]["subtask"]) == ((), "written every 1 s, between chunks")
    assert_refused(pi05.folder, "must hold {task}", subtask=True, subtask_prompt="{goal}")
    assert_refused(pi05.folder, "leaves no room", subtask=True, subtask_prompt="{task}" + "a" * 80)
    assert_refused(pi05.folder, "from 0 to 600", subtask=True, subtask_every_s=-1)
    assert_refused(pi05.folder, "do nothing without", subtask_every_s=2)
    assert_refused(tiny.save_pi(tmp_path / "endless", "pi05"), "no token that ends a text", **ON)
    assert_refused(tiny.save_act(tmp_path / "act", cameras={}, scene=2), "only pi05, eo1", **ON)
    folder = shutil.copytree(pi05.folder, tmp_path / "other")
    edit_weights(folder, lambda weights: weights.update({name_ending(weights, HEAD): torch.ones(1, 32)}))
    assert_refused(folder, "its language head has shape [1, 32]", **ON)
    edit_weights(folder, lambda weights: weights.pop(name_ending(weights, HEAD)))
    assert_refused(folder, "no language head", **ON)
    load(folder)
    tiny.edit_json(folder / "config.json", {"use_visual_memory": True})
    assert_refused(folder, "does not cover use_visual_memory", **ON)


def openpi_paligemma(folder):
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=tiny_openpi.tokenizer_bytes())
    return PaliGemma(folder, 224, 56, lambda text: tokenizer.encode(text, add_bos=True), tokenizer.eos_id()), tokenizer


def test_openpis_pi05_writes_as_paligemma_and_acts_as_its_plain_reference(tmp_path):
    folder = tiny_openpi.save(tmp_path, "pi05_droid")
    spec = load(folder, **DROID).spec
    paligemma, tokenizer = openpi_paligemma(folder)
    paligemma.teach(lessons(spec, 224))
    policy = load(folder, **DROID, **ON)
    runner = PolicyRunner(policy, max_batch=1)
    for light, text in ((False, DARK), (True, LIGHT)):
        request = request_in(light, spec, 224)
        seen = request.observation
        session = runner.open_session(seen.task)
        session.spec = replace(session.spec, cameras=dict.fromkeys(spec.cameras, (224, 224)))
        (piece,) = runner.run(session, request)
        assert piece.subtask == tokenizer.decode(paligemma.generate(seen, "Task: tidy. Subtask: ")) == text
        noise = np.random.default_rng(noise_seed(0, request)).standard_normal((15, 32), np.float32)
        expected = tiny_openpi.plain_chunk("pi05_droid", list(seen.images.values()), seen.state, text, noise)
        np.testing.assert_allclose(piece.actions, expected, atol=1e-4)

    # Through the server's own loop, the text changes soon after the scene does.
    with lab(policy, openpi={}) as made, connect(made.gateways["openpi"].endpoint, proxy=None) as socket:
        socket.recv()

        def said(light):
            seen = request_in(light, spec, 224).observation
            state = {"observation/joint_position": seen.state[:7], "observation/gripper_position": seen.state[7]}
            socket.send(msgpack.packb({**seen.images, **state, "prompt": seen.task}, default=as_openpi))
            reply = socket.recv(60)
            assert isinstance(reply, bytes), reply
            return msgpack.unpackb(reply)["subtask"]

        assert [said(False), said(True)] == [DARK, DARK]
        eventually(lambda: said(True) == LIGHT)


def test_a_tied_head_is_the_table_and_its_endless_text_is_paligemmas_and_a_fault(tmp_path):
    """The weights are as openpi saves them, and nothing has been fitted."""
    folder = tiny_openpi.save(tmp_path, "pi05_droid")
    policy = load(folder, **DROID, **ON)
    weights = policy.subtask_writer.decoder.weights
    assert weights.head.weight.data_ptr() == weights.embedding.data_ptr()
    runner = PolicyRunner(policy, max_batch=1)
    request = request_in(True, policy.spec, 224)
    session = runner.open_session(TASKS[0])
    session.spec = replace(session.spec, cameras=dict.fromkeys(policy.spec.cameras, (224, 224)))
    runner.submit(session, request)
    writing = session.subtasks.writing
    while not (pieces := runner.step()):
        pass
    assert "did not end within 64 tokens" in pieces[0][1].fault
    assert writing.tokens == openpi_paligemma(folder)[0].generate(request.observation, "Task: tidy. Subtask: ")
    with pytest.raises(ValueError, match="'<unused3>', which is no word"):
        policy.subtask_writer.text(openpi_paligemma(folder)[1].encode("go<unused3>"))


def test_openpis_checkpoints_that_cannot_write_are_refused(tmp_path):
    assert_refused(tiny_openpi.save(tmp_path / "pi0", "pi0_droid"), "Only pi0.5", setup="pi0_droid", **ON)
    folder = tiny_openpi.save(tmp_path / "pi05", "pi05_droid")
    edit_weights(folder, lambda weights: weights.update({TABLE: weights.pop(HEAD)}))
    assert_refused(folder, "no language head", **DROID, **ON)


def test_the_types_that_write_are_those_with_a_generate_text():
    writing = []
    for kind, config in PreTrainedConfig.get_known_choices().items():
        if config.__module__.startswith("lerobot."):
            source = importlib.util.find_spec(config.__module__.replace("configuration_", "modeling_")).origin
            if b"def supports_text_generation(" in Path(source).read_bytes():
                writing.append(kind)
    assert sorted(writing) == sorted(types.TEXT_TYPES)


def test_a_policy_with_generate_text_is_asked_as_lerobot_asks_it(pi05, tmp_path):
    words = str(pi05.folder.with_name("words"))
    folder = tiny.save_pi(
        tmp_path / "fineart",
        "fineart_vla",
        cameras={"top": (32, 32)},
        text_tokenizer_name=words,
        enable_fast_action_loss=False,
    )
    spec = family.describe(folder).spec
    paligemma = PaliGemma(folder, 32, 8, pi05.tokenizer.encode, pi05.tokenizer.eos_token_id)
    paligemma.teach(lessons(spec, 32, "User: {}\nAssistant:"))
    with tiny.small_gemma():
        assert verdict(folder, **ON) == ""
        original = tiny.Original(folder)
    requests = [request_in(light, spec, 32, episode=1) for light in (False, True)]
    pieces = Robots(load(folder, **ON), requests).ask(requests)
    assert [piece.subtask for piece in pieces] == [DARK, LIGHT]
    for request, piece in zip(requests, pieces, strict=True):
        seen = request.observation
        frame = {"observation.images.top": seen.images["top"], tiny.STATE: seen.state.astype(np.float32)}
        batch = prepare_observation_for_inference(frame, torch.device("cpu"), seen.task)
        query = {"query_kind": "next_subtask", "query_text": seen.task}
        assert piece.subtask == original.policy.generate_text(original.pre(batch | query))
        expected = original.chunk(with_task(request, piece.subtask), noise_seed(0, request))
        np.testing.assert_allclose(piece.actions, expected[: len(piece.actions)], atol=1e-4)

    assert_refused(folder, "subtask_prompt is for pi05", subtask=True, subtask_prompt="{task}")
    for setting, cause in (
        ({"memory_scratchpad": True}, "memory_scratchpad"),
        ({"text_loss_weight": 0}, "weight of 0"),
    ):
        tiny.edit_json(folder / "config.json", setting)
        assert_refused(folder, cause, **ON)
