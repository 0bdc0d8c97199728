"""The Muon optimiser, in fp32 unless under autocast. The one in torch uses bfloat16, which is slow on most CPUs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Steps each matrix along its Nesterov momentum, with all singular values brought near to 1."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, momentum: float = 0.95, decay: float = 0.02) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum, "decay": decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            # Small matrices take less time in one batch for each shape than one at a time.
            by_shape: dict[torch.Size, list[Tensor]] = {}
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape.setdefault(matrix.shape, []).append(matrix)
            for (rows, columns), matrices in by_shape.items():
                momenta = torch.stack([self._momentum(matrix, group["momentum"]) for matrix in matrices])
                scale = max(1, rows / columns) ** 0.5
                for matrix, direction in zip(matrices, _orthogonalise(momenta), strict=True):
                    matrix.mul_(1 - group["lr"] * group["decay"]).sub_(direction, alpha=group["lr"] * scale)

    def _momentum(self, matrix: Tensor, momentum: float) -> Tensor:
        assert matrix.grad is not None
        state = self.state[matrix]
        if "average" not in state:
            state["average"] = torch.zeros_like(matrix)
        return matrix.grad.lerp(state["average"].lerp_(matrix.grad, 1 - momentum), momentum)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Five quintic Newton-Schulz steps on [count, rows, columns], turned so that the Gram matrix is the smaller."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT.contiguous()).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
