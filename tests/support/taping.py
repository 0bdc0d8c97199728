"""A stand-in for a GPU's graphs, for work that is made of torch's operations."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vla_runtime.backends.cuda.device import Interpreter

aten = torch.ops.aten
# The first three make a tensor of the host's data. The others' shapes depend on values, so they wait for the device.
UNRECORDABLE = (aten.lift_fresh, aten.lift_fresh_copy, aten.tensor, aten.nonzero, aten.masked_select)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the tensors that they had, and runs none of the caller's Python."""

    def __init__(self):
        super().__init__()
        self._steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        reads_a_value = not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result))
        by_mask = operation is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        if reads_a_value or by_mask or operation.overloadpacket in UNRECORDABLE:
            raise RuntimeError(f"{operation} cannot be recorded")
        self._steps.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        fresh = {}
        for operation, args, kwargs, result in self._steps:
            args, kwargs = tree_map_only(torch.Tensor, lambda old: fresh.get(id(old), old), (args, kwargs))
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(operation(*args, **kwargs)), strict=True))


class Taping(Interpreter):
    def record(self, work):
        work()
        with Tape() as tape:
            work()
        return tape.replay
