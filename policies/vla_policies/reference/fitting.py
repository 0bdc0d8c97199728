"""The optimiser's loop, which saves as it goes."""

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
    stage: str, loss: nn.Module, examples: Examples, steps: int, lr: float, save: Path, on_progress: OnProgress
) -> None:
    """Muon for the inner matrices, AdamW at `lr` for the rest. A resumed run builds up its momenta anew."""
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
    for step in range(first_step, steps):
        loss({name: rows[order[step]].to(device) for name, rows in examples.items()}).backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
        for optimiser in optimisers:
            warm_up, cool_down = (step - first_step + 1) / 20, (1 - step / steps) / 0.9
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * min(warm_up, 1, cool_down)
            optimiser.step()
            optimiser.zero_grad()
        if (step + 1) % SAVE_EVERY_STEPS == 0 or step + 1 == steps:
            save_tensors({**loss.state_dict(), "step": torch.tensor(step + 1)}, save)
        on_progress(stage, step + 1, steps)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Whole or not at all."""
    partial = path.with_suffix(".partial")
    save_file({name: tensor.contiguous().cpu() for name, tensor in tensors.items()}, partial)
    partial.chmod(0o644)  # safetensors leaves it readable by its owner alone
    partial.replace(path)
