"""Puts a model's weights on a back end: in our own transformer if that covers it, or else in transformers' layers."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from vla_runtime.backends.base import Backend
from vla_runtime.backends.weights import Architecture, Linear, TorchLinear
from vla_runtime.errors import DecodeError
from vla_runtime.models import building, checks
from vla_runtime.models.fallback import TransformersNetwork
from vla_runtime.models.limits import require_attention_only
from vla_runtime.models.transformer import Transformer
from vla_runtime.models.weights import WeightFiles

AnyNetwork = Transformer | TransformersNetwork


def from_files(config: Any, files: WeightFiles, backend: Backend) -> Transformer | None:
    """Weights go from the files to the back end, one product at a time. None if our transformer does not cover them."""
    if (sizes := building.architecture_of(config)) is None:
        return None
    embedding_name = f"{building.EMBEDDING}.weight"
    head_name = f"{building.HEAD}.weight"
    expected = building.expected_shapes(config, sizes)
    if config.tie_word_embeddings and head_name not in files:
        del expected[head_name]
    if any(files.shapes.get(name) != shape for name, shape in expected.items()):
        return None
    # Some checkpoints store a tied head too. As in transformers, it counts only if it differs from the embedding.
    is_tied = config.tie_word_embeddings and (head_name not in files or files[head_name].equal(files[embedding_name]))
    # The cpu back end widens each row as it reads it, which halves a large table.
    stays_narrow = backend.name == "cpu" and files[embedding_name].dtype == torch.bfloat16
    embedding = files.copy(embedding_name, backend.device, torch.bfloat16 if stays_narrow else backend.dtype)

    def linear(names: list[str]) -> Linear:
        is_head = names == [building.HEAD]
        if is_head and is_tied:
            return backend.linear([embedding], None, is_head)
        has_bias = f"{names[0]}.bias" in expected
        bias = torch.cat([files[f"{name}.bias"] for name in names]) if has_bias else None
        weights = [files[f"{name}.weight"] for name in names]
        made = backend.linear(weights, bias, is_head)
        if isinstance(made, TorchLinear) and made.weight.data_ptr() == weights[0].data_ptr():
            made.weight = files.copy(f"{names[0]}.weight")  # It needed no conversion, so it still lay in the file.
        return made

    return building.build_transformer(config, sizes, backend, files, embedding, linear)


def from_module(model: Any, backend: Backend) -> AnyNetwork:
    """Takes a transformers model over. Its linear layers become the back end's, so the weights exist only once.

    Its owner may have changed it in any way, so what we make of it is compared with its own forward pass.
    """
    config = model.config.get_text_config()
    require_attention_only(model.config)
    model.eval().requires_grad_(False)
    sizes = building.architecture_of(model.config)
    own = _as_transformer(model, sizes, backend) if sizes is not None and _is_stock(model, sizes) else None
    convert_linears(model, backend, model.get_output_embeddings())
    for parameter in model.parameters():  # Buffers keep their type, because rotary frequencies need float32.
        parameter.data = parameter.data.to(backend.device, backend.dtype if parameter.is_floating_point() else None)
    model.to(backend.device)

    model.set_attn_implementation("eager")  # This is the one implementation that every model has in full.
    expected = checks.plain_logits(model, backend)
    if own is not None:
        if (problem := checks.network_problem(own, expected)) is None:
            return own
        logging.getLogger(__name__).warning("Running transformers' own layers, which is slower: ours %s.", problem)
    fallback = TransformersNetwork(model, backend)
    if (problem := checks.network_problem(fallback, expected)) is not None:
        raise DecodeError(f"{config.model_type} models are not supported: a cached, batched pass {problem}.")
    return fallback


def convert_linears(model: Any, backend: Backend, head: nn.Module | None = None) -> None:
    """It goes one layer at a time, so that the old and the new weights are never both in memory."""
    from transformers.pytorch_utils import Conv1D

    head_name = next((name for name, module in model.named_modules() if module is head), None)
    del head
    for name in [name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]:
        old = model.get_submodule(name)
        weight = old.weight.T if isinstance(old, Conv1D) else old.weight
        bias = None if old.bias is None else old.bias.detach()
        model.set_submodule(name, backend.linear([weight.detach()], bias, name == head_name))


def convert_small_layers(module: nn.Module, backend: Backend) -> None:
    """Gives a small encoder the back end's products and convolutions. It then takes one image at a time."""
    convert_linears(module, backend)
    for name, child in module.named_children():
        if type(child) is nn.Sequential:
            module.set_submodule(name, backend.convolutions(child))


class Columns(nn.Module):
    """Some outputs of a stacked product. It keeps a transformers model working without a second copy of the weights."""

    def __init__(self, stacked: Linear, start: int, stop: int) -> None:
        super().__init__()
        self.stacked = stacked
        self.columns = slice(start, stop)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.stacked(x)[..., self.columns]
        return out


def _is_stock(model: Any, sizes: Architecture) -> bool:
    """Adapters such as LoRA wrap the projections, and pruning changes their shapes."""
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters(remove_duplicate=False)}
    projections = [module for name, module in model.named_modules() if name.endswith(("_proj", building.HEAD))]
    if shapes != building.expected_shapes(model.config, sizes) or any(type(m) is not nn.Linear for m in projections):
        return False
    # A change to these two may show only at some tokens or late positions, which the short check would miss.
    rotary = getattr(model.model, "rotary_emb", None)
    if rotary is None or not _is_unchanged(rotary) or not _is_unchanged(model.get_submodule(building.EMBEDDING)):
        return False
    return bool(rotary.inv_freq.shape == rotary.original_inv_freq.shape == (sizes.head_dim // 2,))


def _is_unchanged(module: nn.Module) -> bool:
    """It runs the code of torch or of transformers, and nothing else."""
    is_hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not is_hooked and type(module).forward.__module__.startswith(("torch.", "transformers."))


def _as_transformer(model: Any, sizes: Architecture, backend: Backend) -> Transformer:
    table = model.get_submodule(building.EMBEDDING).weight
    table.data = table.data.to(backend.device, backend.dtype).contiguous()
    norms = {name: weight.detach() for name, weight in model.named_parameters() if name.endswith("norm.weight")}

    def linear(names: list[str]) -> Linear:
        parts = [model.get_submodule(name) for name in names]
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        stacked = backend.linear([part.weight.detach() for part in parts], bias, names == [building.HEAD])
        start = 0
        for name, part in zip(names, parts, strict=True):
            stop = start + part.out_features
            model.set_submodule(name, stacked if len(parts) == 1 else Columns(stacked, start, stop))
            start = stop
        return stacked

    return building.build_transformer(model.config, sizes, backend, norms, table.data, linear, model.model.rotary_emb)


def language_half(model: Any) -> Any:
    """A vision-language model's decoder and head, as a plain causal model with the same weights."""
    import transformers

    layers = model.get_decoder()
    # Qwen's vision-language models have no causal class of their own.
    kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(layers.config), transformers.Qwen2ForCausalLM)
    with torch.device("meta"):
        plain = kind(layers.config)
    plain.model = layers
    plain.lm_head = model.lm_head
    return plain
