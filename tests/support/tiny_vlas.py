"""Tiny token VLAs in their real formats, and their greedy decoding with none of our code."""

import json
from dataclasses import dataclass, replace

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from vla_runtime.contracts import ChunkRequest, Observation
from vla_runtime.engine.loading import load_policy
from vla_runtime.engine.policy import PolicyRunner

STEPS, AXES = 4, 2
LOW, HIGH = np.array([-3.0, 10.0]), np.array([5.0, 12.0])
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = LAYERS | {"num_key_value_heads": 1, "vocab_size": 1400, "initializer_range": 0.2, "pad_token_id": None}
VISION = LAYERS | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8, "initializer_range": 0.2}
TASKS = (" Stack the_Cubes", "pour", "Öffne die Tür")
TRAP = "raise SystemExit('the code of a checkpoint was run')"


@dataclass
class Answer:
    tokens: list[int]
    logits: torch.Tensor  # [tokens, vocabulary]
    actions: np.ndarray


@dataclass
class Case:
    folder: object
    observations: list[Observation]
    answers: list[Answer]


def observations(cameras, states=AXES, size=(40, 56)):
    """The second has a joint at its lower limit, and the third one below it."""
    random = np.random.default_rng(0)
    values = [random.uniform(LOW, HIGH), np.array([LOW[0], 11.3]), np.array([1.7, LOW[1] - 0.1])]
    return [
        Observation(
            images={name: random.integers(0, 256, (*size, 3), np.uint8) for name in cameras},
            state=state[:states].astype(np.float32),
            task=task,
        )
        for task, state in zip(TASKS, values, strict=True)
    ]


def lessons():
    """A chunk for each observation, in units from -1 to 1."""
    return np.random.default_rng(1).uniform(-0.6, 0.6, (len(TASKS), 1, AXES)) + 0.05 * np.arange(STEPS)[:, None]


def teach(parameters, loss):
    """Random weights spell no chunk, so a model learns a few by heart."""
    optimiser = torch.optim.Adam(parameters, 2e-2, betas=(0.9, 0.95))
    for _ in range(400):
        optimiser.zero_grad()
        if (value := loss()) < 0.03:
            return
        value.backward()
        optimiser.step()
    raise AssertionError(f"the loss is still {value}")


def roughen(model):
    """Norms and biases start as ones and zeros, which would hide their misuse."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def tokenizer(size=256, first=False, **marks):
    """A token for each byte and for "Action", then spare ones up to `size`, then the markers."""
    merges = [("Action"[:n], "Action"[n]) for n in range(1, 6)]
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    names += [f"<spare{index}>" for index in range(len(names), size)]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<bos>"])
    if first:
        core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", len(names))])
    ends = {"bos_token": "<bos>", "eos_token": "<end>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=marks, **ends)


def template(image):
    return (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{% if part.type == 'image' %}"
        f"{{% if add_vision_id %}}Picture {{{{ loop.index }}}}: {{% endif %}}{image}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}<end>{% endfor %}assistant:"
    )


def stock_vlm(kind):
    """A random model and its processor."""
    t, text, settings = transformers, dict(TEXT), {"vision_config": dict(VISION)}
    square = {"size": {"height": 32, "width": 32}}
    if kind in ("smolvlm", "idefics3"):
        words = tokenizer(image_token="<image>", fake_image_token="<fake>", global_image_token="<global-img>")
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        common = {"image_seq_len": 4, "chat_template": template("<image>")}
        if kind == "smolvlm":
            processor = t.SmolVLMProcessor(t.SmolVLMImageProcessor(**sizes), words, t.SmolVLMVideoProcessor(), **common)
        else:
            processor = t.Idefics3Processor(t.Idefics3ImageProcessor(**sizes), words, **common)
        text, settings = text | {"model_type": "llama"}, settings | {"scale_factor": 2, "pad_token_id": 0}
    elif kind == "llava":
        words = tokenizer(first=True, image_token="<image>")
        images = t.CLIPImageProcessor(crop_size=square["size"], size={"shortest_edge": 32})
        processor = t.LlavaProcessor(images, words, 8, "default", template("<image>"), num_additional_image_tokens=1)
        text, settings = text | {"model_type": "qwen3", "head_dim": 16}, settings | {"vision_feature_layer": -1}
    elif kind == "paligemma":
        words, images = tokenizer(image_token="<image>"), t.SiglipImageProcessor(**square, image_seq_length=16)
        processor = t.PaliGemmaProcessor(images, words)
        text, settings = text | {"model_type": "gemma", "head_dim": 16}, settings | {"projection_dim": 32}
        settings["vision_config"] |= {"model_type": "siglip_vision_model", "vision_use_head": False}
    else:
        words = tokenizer(image_token="<pixels>", video_token="<video>", start_token="<see>", stop_token="<seen>")
        make = t.Qwen2VLProcessor if kind == "qwen2_vl" else t.Qwen2_5_VLProcessor
        parts = t.Qwen2VLImageProcessor(), words, t.Qwen2VLVideoProcessor()
        processor = make(*parts, chat_template=template("<see><pixels><seen>"))
        text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
        text |= {"bos_token_id": None, "eos_token_id": None}
        widths = {"embed_dim": 32} if kind == "qwen2_vl" else {"out_hidden_size": 32, "intermediate_size": 32}
        settings["vision_config"] = widths | {"depth": 1, "num_heads": 2, "hidden_size": 32, "initializer_range": 0.2}
    config = t.AutoConfig.for_model(kind, text_config=text, tie_word_embeddings=False, **settings)
    config.image_token_id, config.initializer_range = words.image_token_id, 0.2
    torch.manual_seed(0)
    return roughen(t.AutoModelForImageTextToText.from_config(config)), processor


def generate(model, inputs, allowed, end_id, said=()):
    """transformers' greedy tokens and their logits. `allowed` is given the output so far."""
    start = inputs["input_ids"].shape[1] - len(said)
    done = model.generate(
        **{name: value for name, value in inputs.items() if name != "labels"},
        prefix_allowed_tokens_fn=lambda _, ids: list(allowed(ids[start:].tolist())) or [end_id],
        **{"do_sample": False, "max_new_tokens": 400, "eos_token_id": end_id, "pad_token_id": end_id},
        **{"return_dict_in_generate": True, "output_logits": True},
    )
    return done.sequences[0, start:].tolist(), torch.cat(done.logits)


def followed_by(inputs, ids):
    tail = torch.tensor([ids])
    fills = {"input_ids": tail, "attention_mask": tail * 0 + 1, "mm_token_type_ids": tail * 0}
    return {name: torch.cat([own, fills[name]], 1) if name in fills else own for name, own in inputs.items()}


def teach_text(model, words, prompts, texts):
    """Only the language model learns, so what it is given is worked out once."""
    layers, given = model.get_decoder(), []
    answers = [words.encode(text + words.eos_token, add_special_tokens=False) for text in texts]
    hook = layers.register_forward_pre_hook(lambda _, __, keywords: given.append(keywords), with_kwargs=True)
    with hook, torch.no_grad():
        for inputs, answer in zip(prompts, answers, strict=True):
            model(**followed_by(inputs, answer), use_cache=False)

    def loss():
        states = [layers(**own)[0][0, -len(answer) - 1 : -1] for own, answer in zip(given, answers, strict=True)]
        targets = torch.tensor([token for answer in answers for token in answer])
        return torch.nn.functional.cross_entropy(model.lm_head(torch.cat(states)), targets)

    teach([*layers.parameters(), *model.lm_head.parameters()], loss)


def write_json(path, content):
    path.write_text(json.dumps(content, default=lambda values: values.tolist()))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def engine_for(folder, speculation="off", **options):
    return PolicyRunner(load_policy(str(folder), options, device="cpu", dtype=torch.float32), speculation)


def request(observation, tick=0, prefix=(), axes=AXES):
    prefix = np.reshape(prefix, (-1, axes))
    return ChunkRequest(request_id=tick, episode=0, tick=tick, observation=observation, prefix=prefix)


def open_session(engine, observation, depth):
    session = engine.open_session(observation.task)
    session.depth = depth
    session.spec = replace(session.spec, cameras={name: own.shape[:2] for name, own in observation.images.items()})
    return session


def run_together(engine, sessions, requests):
    """Each request's tokens and pieces."""
    for session, own in zip(sessions, requests, strict=True):
        engine.submit(session, own)
    pieces = {session: [] for session in sessions}
    while engine.busy:
        for session, piece in engine.step():
            pieces[session].append(piece)
    return [(getattr(session.last_job._sequence, "output", None), pieces[session]) for session in sessions]


def actions_of(pieces):
    assert [piece.fault for piece in pieces if piece.fault] == []
    return np.concatenate([piece.actions for piece in pieces])


def check_exact(engine, case):
    """Alone and together, at each depth; the second round drafts from the first."""
    assert engine.tokens.model.network.weights is not None, "It fell back to transformers' layers."
    assert len({tuple(answer.tokens) for answer in case.answers}) == len(case.answers)
    requests = [request(observation, axes=len(engine.spec.action_names)) for observation in case.observations]
    for depth, group in ((0, slice(0, 1)), (6, slice(1, 2)), (0, slice(None)), (6, slice(None)), (None, slice(1, 3))):
        sessions = [open_session(engine, observation, depth) for observation in case.observations[group]]
        for _ in range(2 if depth else 1):
            results = run_together(engine, sessions, requests[group])
            for (tokens, pieces), answer in zip(results, case.answers[group], strict=True):
                assert tokens == answer.tokens
                np.testing.assert_allclose(actions_of(pieces), answer.actions, atol=1e-5)
                passes, chosen = pieces[-1].passes, pieces[-1].tokens
                assert depth != 0 or passes == chosen
        assert depth != 6 or passes < chosen


def check_logits(engine, case, monkeypatch):
    """A model that knows its answers by heart would give them from a slightly wrong prompt too."""
    model = engine.tokens.model
    rows = {}

    def recording(segments, *arguments, run=model.run):
        sampled = yield from run(segments, *arguments)
        if segments[0].logit_rows:
            rows[segments[0].table.length] = sampled.logits()[0].clone()
        return sampled

    monkeypatch.setattr(model, "run", recording)
    for observation, answer in zip(case.observations, case.answers, strict=True):
        rows.clear()
        session = open_session(engine, observation, 0)
        engine.run(session, request(observation, axes=len(engine.spec.action_names)))
        assert len(rows) >= len(answer.tokens) - 1
        for length, row in rows.items():
            expected = answer.logits[length - session.last_job._sequence.prompt_length]
            assert (row - expected).norm() < 1e-4 * expected.norm()


def check_bfloat16(case, **options):
    """The default on a GPU. Rounding may turn a near tie, so only the first token must be the same."""
    engine = PolicyRunner(load_policy(str(case.folder), options, dtype=torch.bfloat16), 4)
    observation = case.observations[0]
    own = request(observation, axes=len(engine.spec.action_names))
    ((tokens, _),) = run_together(engine, [open_session(engine, observation, 4)], [own])
    assert (engine.tokens.model.dtype, tokens[0]) == (torch.bfloat16, case.answers[0].tokens[0])
