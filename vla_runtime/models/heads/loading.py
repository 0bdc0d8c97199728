"""Loads a head for a target that is already loaded."""

from vla_runtime.backends.choose import make_backend
from vla_runtime.models import budget
from vla_runtime.models.heads.config import HeadCheckpoint, Target
from vla_runtime.models.heads.dflash import DFlash
from vla_runtime.models.heads.eagle import Eagle
from vla_runtime.models.heads.formats import read_head
from vla_runtime.models.heads.network import HeadNetwork
from vla_runtime.models.loading import AnyNetwork


def target_of(name: str, network: AnyNetwork) -> Target:
    return Target(name=name, layers=len(network.windows), hidden=network.hidden_size, vocabulary=network.vocabulary)


def load_head(ref: str, target_name: str, target: AnyNetwork, rounded: bool = True) -> HeadNetwork:
    checkpoint = read_head(ref, target_of(target_name, target))
    with budget.memory_for(f"the weights of the head {ref}", target.backend.device, "Leave out --draft."):
        return build_head(checkpoint, target, rounded)


def build_head(checkpoint: HeadCheckpoint, target: AnyNetwork, rounded: bool = True) -> HeadNetwork:
    """On a CPU its weights are rounded to 8 bits, which changes no output."""
    of_target = target.backend
    backend = make_backend(of_target.name, of_target.device, of_target.dtype, "int8" if rounded else None)
    return (Eagle if checkpoint.config.kind == "eagle3" else DFlash)(checkpoint, target, backend)
