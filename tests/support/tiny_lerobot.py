"""Tiny random LeRobot checkpoints, saved by LeRobot itself, and its own way of running them to compare with."""

import json

import numpy as np
import torch
import transformers
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies import (
    get_policy_class,
    make_policy_config,
    make_pre_post_processors,
    prepare_observation_for_inference,
)
from vla_policies.lerobot import samples
from vla_policies.lerobot.samples import save_tokenizer

from vla_runtime.contracts import ChunkRequest, Observation

CAMERAS = {"top": (32, 48)}  # Diffusion and VQ-BeT need a side of over 32
STATE, SCENE, ACTION = "observation.state", "observation.environment_state", "action"
LAYERS = samples.TINY_LAYERS
VOCABULARY = samples.TINY_VOCABULARY


def statistics_for(features, seed=0):
    """Far from zero and one, and different for each value, so that skipping or mixing them shows."""
    random, statistics = np.random.default_rng(seed), {}
    for key, feature in features.items():
        visual = feature.type is FeatureType.VISUAL
        shape = (3, 1, 1) if visual else feature.shape
        mean, std = (random.uniform(*((0.2, 0.6) if visual else (2, 5)), shape) for _ in range(2))
        parts = {"mean": mean, "std": std, "min": mean - std, "max": mean + std, "q01": mean - std, "q99": mean + std}
        statistics[key] = {part: torch.tensor(values, dtype=torch.float32) for part, values in parts.items()}
    return statistics


def save_policy(
    folder, kind, cameras=CAMERAS, state=3, action=3, scene=0, statistics=None, rename=None, seed=0, **settings
):
    """`cameras` is {name: (height, width)}, the name "image" being observation.image. `scene` is the environment
    state's width. `statistics` replaces those of some features, or with None removes them."""
    inputs = {
        "observation.image" if name == "image" else f"observation.images.{name}": PolicyFeature(
            FeatureType.VISUAL, (3, *size)
        )
        for name, size in cameras.items()
    }
    for key, feature_type, width in ((STATE, FeatureType.STATE, state), (SCENE, FeatureType.ENV, scene)):
        if width:
            inputs[key] = PolicyFeature(feature_type, (width,))
    outputs = {ACTION: PolicyFeature(FeatureType.ACTION, (action,))}
    statistics = statistics_for(inputs | outputs, seed) | (statistics or {})
    config = make_policy_config(kind, input_features=inputs, output_features=outputs, device="cpu", **settings)
    torch.manual_seed(seed)
    policy = get_policy_class(kind)(config)
    with torch.no_grad():
        for parameter in policy.parameters():
            if parameter.ndim == 1 or not parameter.any():  # ones and zeros would hide a tensor that was not loaded
                parameter += 0.1 * torch.randn_like(parameter)
    if kind == "vqbet":
        policy.vqbet.action_head.vqvae_model.discretized.fill_(True)
        for name, buffer in policy.vqbet.action_head.named_buffers():
            if name.endswith("initted"):
                buffer.fill_(1)
            elif name.endswith("embed"):
                buffer.normal_()
    pre, post = make_pre_post_processors(config, dataset_stats={key: own for key, own in statistics.items() if own})
    pre.steps[0].rename_map = rename or {}
    for part in (policy, pre, post):
        part.save_pretrained(folder)
    return folder


def save_act(folder, **changes):
    """The keywords are those of `save_policy`, and ACTConfig's."""
    sizes = {"dim_model": 32, "n_heads": 2, "dim_feedforward": 64, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    steps = {"chunk_size": 12, "n_action_steps": 6}
    return save_policy(folder, "act", **sizes | steps | {"pretrained_backbone_weights": None} | changes)


def save_diffusion(folder, **changes):
    """Chunks of 15 steps, of which LeRobot plays 6, from two observations."""
    sizes = {"down_dims": (16, 32), "diffusion_step_embed_dim": 16, "spatial_softmax_num_keypoints": 4}
    steps = {"horizon": 16, "n_action_steps": 6, "num_train_timesteps": 20, "num_inference_steps": 4}
    vision = {"pretrained_backbone_weights": None, "use_separate_rgb_encoder_per_camera": False}
    return save_policy(folder, "diffusion", **sizes | steps | vision | changes)


def save_smolvlm(folder):
    text = samples.TINY_TEXT | {"initializer_range": 0.2}
    samples.save_smolvlm(folder, text, LAYERS | {"image_size": 32, "patch_size": 8}, scale_factor=2)
    return str(folder)


def save_smolvla(folder, **changes):
    """Its backbone's settings go into a folder beside it."""
    settings = {"vlm_model_name": save_smolvlm(folder.with_name(f"{folder.name}-backbone")), "num_vlm_layers": 2}
    settings |= {"resize_imgs_with_padding": (32, 32), "max_state_dim": 8, "max_action_dim": 8}
    return save_policy(
        folder, "smolvla", **settings | {"chunk_size": 12, "n_action_steps": 6, "num_steps": 4} | changes
    )


def small_gemma():
    """The pi models are saved and loaded in here."""
    return samples.small_gemma(patch=8)


def save_pi(folder, kind="pi0", **changes):
    """pi0 or pi05. Load it inside `small_gemma`."""
    save_tokenizer(tokenizer := folder.with_name(f"{folder.name}-tokenizer"))
    settings = {"text_tokenizer_name": str(tokenizer), "tokenizer_max_length": 72, "image_resolution": (32, 32)}
    settings |= {"max_state_dim": 8, "max_action_dim": 8, "chunk_size": 12, "n_action_steps": 6}
    with small_gemma():
        return save_policy(folder, kind, **settings | {"num_inference_steps": 4} | changes)


def save_vqbet(folder, **changes):
    sizes = {"gpt_input_dim": 16, "gpt_output_dim": 16, "gpt_hidden_dim": 16, "gpt_n_layer": 1, "gpt_n_head": 2}
    sizes |= {"vqvae_embedding_dim": 8, "vqvae_enc_hidden_dim": 8, "spatial_softmax_num_keypoints": 4}
    vision = {"pretrained_backbone_weights": None, "crop_shape": None}
    return save_policy(folder, "vqbet", **sizes | vision | {"n_obs_steps": 3} | changes)


def save_tdmpc(folder, **changes):
    sizes = {"state_encoder_hidden_dim": 16, "latent_dim": 8, "mlp_dim": 16, "q_ensemble_size": 2}
    planner = {"cem_iterations": 2, "n_gaussian_samples": 16, "n_pi_samples": 4, "n_elites": 4}
    return save_policy(folder, "tdmpc", **sizes | planner | {"cameras": {}, "scene": 2} | changes)


def save_multi_task_dit(folder, **changes):
    clip = folder.with_name(f"{folder.name}-clip")  # LeRobot wants that word in its name
    text = LAYERS | {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.CLIPConfig(text_config=text, vision_config=LAYERS | {"image_size": 32, "patch_size": 8})
    transformers.CLIPModel(config).save_pretrained(clip)
    save_tokenizer(clip)
    settings = {"vision_encoder_name": str(clip), "text_encoder_name": str(clip), "image_crop_shape": (32, 32)}
    settings |= {"hidden_dim": 32, "num_layers": 1, "num_heads": 2, "timestep_embed_dim": 16}
    steps = {"horizon": 8, "n_action_steps": 4, "num_train_timesteps": 20, "num_inference_steps": 4}
    return save_policy(folder, "multi_task_dit", **settings | steps | changes)


def edit_json(path, change):
    """`change` is a function that alters the content, or the keys to set."""
    content = json.loads(path.read_text())
    change(content) if callable(change) else content.update(change)
    path.write_text(json.dumps(content))


def random_request(spec, seed, tick=0, prefix=None, task="stack the cubes", size=(40, 56)):
    """`size` is for the cameras that may have any."""
    random = np.random.default_rng(seed)

    def observe():
        shapes = {name: own if any(own) else size for name, own in spec.cameras.items()}
        images = {name: random.integers(0, 256, (*shape, 3), np.uint8) for name, shape in shapes.items()}
        return Observation(images=images, state=random.uniform(1, 6, len(spec.state_names)), task=task)

    return ChunkRequest(
        request_id=tick,
        episode=seed,
        tick=tick,
        observation=observe(),
        prefix=np.empty((0, len(spec.action_names))) if prefix is None else prefix,
        history=tuple(observe() for _ in range(spec.history_ticks)),
    )


class Original:
    """A checkpoint as LeRobot loads and runs it, with none of our code."""

    def __init__(self, folder, **changes):
        self.config = PreTrainedConfig.from_pretrained(folder)
        for name, value in changes.items():
            setattr(self.config, name, value)
        self.policy = get_policy_class(self.config.type).from_pretrained(folder, config=self.config, strict=True)
        self.policy.float().eval()
        self.pre, self.post = make_pre_post_processors(self.config, pretrained_path=folder)

    def batch(self, observation):
        frame = {
            "observation.image" if name == "image" else f"observation.images.{name}": image
            for name, image in observation.images.items()
        }
        scene = self.config.env_state_feature
        own = len(observation.state) - (scene.shape[0] if scene else 0)
        state = observation.state.astype(np.float32)
        frame |= {STATE: state[:own]} | ({SCENE: state[own:]} if scene else {})
        return self.pre(prepare_observation_for_inference(frame, torch.device("cpu"), observation.task))

    def step(self, observation):
        """One tick of LeRobot's own loop."""
        return self.post(self.policy.select_action(self.batch(observation)))[0].numpy()

    def chunk(self, request, seed=0, **keywords):
        """LeRobot draws its own noise, from torch's generator at `seed`."""
        *earlier, batch = [self.batch(observation) for observation in (*request.history, request.observation)]
        if self.config.type == "diffusion":
            batch |= {
                key: torch.stack([own[key] for own in (*earlier, batch)], 1) for key in self.config.input_features
            }
        torch.manual_seed(seed)
        return self.post(self.policy.predict_action_chunk(batch, **keywords))[0].numpy()
