"""The optimiser's loop, which saves as it goes."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from vla_policies.reference.muon import Muon
from vla_runtime.common.progress import OnProgress

Examples = dict[str, Tensor]

BATCH = 64
SAVE_EVERY_STEPS = 250


def fit(
    stage: str,
    loss: nn.Module,
    examples: Examples,
    steps: int,
    lr: float,
    save: Path,
    on_progress: OnProgress,
    *,
    mixed_precision: bool = False,
) -> None:
    """Muon for the inner matrices, AdamW at `lr` for the rest. A resumed run builds up its momenta anew.

    With `mixed_precision`, the products of the loss and of Muon are in bfloat16 on hardware where that is faster.
    """
    named = dict(loss.named_parameters())
    matrices = {name: p for name, p in named.items() if p.ndim == 2 and (".layers." in name or "fuse." in name)}
    others = [p for name, p in named.items() if name not in matrices]
    optimisers: list[torch.optim.Optimizer] = [torch.optim.AdamW(others, lr, betas=(0.9, 0.98), weight_decay=0)]
    if matrices:
        optimisers.append(Muon(matrices.values(), lr=6e-3))
    first_step = 0
    if save.exists():
        saved = load_file(save)
        first_step = int(saved.pop("step"))
        loss.load_state_dict(saved)

    frames, device = len(examples["words"]), others[0].device
    order = torch.cat([torch.randperm(frames) for _ in range(steps * BATCH // frames + 1)]).split(BATCH)
    precision: AbstractContextManager[object] = nullcontext()
    if mixed_precision and _has_fast_bfloat16(device):
        precision = torch.autocast(device.type, torch.bfloat16)
    for step in range(first_step, steps):
        with precision:
            value = loss({name: rows[order[step]].to(device) for name, rows in examples.items()})
        value.backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
        for optimiser in optimisers:
            warm_up, cool_down = (step - first_step + 1) / 20, (1 - step / steps) / 0.9
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * min(warm_up, 1, cool_down)
            with precision:
                optimiser.step()
            optimiser.zero_grad()
        if (step + 1) % SAVE_EVERY_STEPS == 0 or step + 1 == steps:
            save_tensors({**loss.state_dict(), "step": torch.tensor(step + 1)}, save)
        on_progress(stage, step + 1, steps)


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Older releases of torch cannot say what the CPU has.
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and bool(capabilities.get("amx_bf16"))


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Whole or not at all."""
    partial = path.with_suffix(".partial")
    save_file({name: tensor.contiguous().cpu() for name, tensor in tensors.items()}, partial)
    partial.chmod(0o644)  # safetensors leaves it readable by its owner alone
    partial.replace(path)
