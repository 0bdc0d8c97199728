"""How much of a cluster each worker or replica takes. Ray then finds it a node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vla_runtime.errors import InputError


@dataclass(frozen=True)
class Node:
    host: str
    cores: int
    gpus: int


@dataclass(frozen=True)
class Share:
    cores: int
    gpus: int

    def places(self, nodes: Sequence[Node]) -> int:
        return sum(min(node.cores // self.cores, node.gpus if self.gpus else node.cores) for node in nodes)

    @property
    def options(self) -> dict[str, Any]:
        return {"num_cpus": self.cores, "num_gpus": self.gpus, "scheduling_strategy": "SPREAD"}


def gpus_for(devices: Sequence[str], nodes: Sequence[Node]) -> int:
    """1 if an engine with models on these devices is to have a GPU of its own."""
    if numbered := [device for device in devices if device.startswith("cuda:")]:
        raise InputError(f"On Ray each engine is given a GPU of its own. Use --device cuda, not {numbered[0]}.")
    present = any(node.gpus for node in nodes)
    if "cuda" in devices and not present:
        raise InputError("The Ray cluster has no GPU. Use --device cpu.")
    return int(present and not {"auto", "cuda"}.isdisjoint(devices))


def worker_share(nodes: Sequence[Node], devices: Sequence[str], cores: int) -> Share:
    gpus = gpus_for(devices, nodes)
    return Share(min(cores, max(node.cores for node in nodes if node.gpus >= gpus)), gpus)


def replica_share(nodes: Sequence[Node], devices: Sequence[str], count: int, threads: int | None) -> Share:
    """A GPU and its part of the node's cores, or as many cores as each of `count` can have."""
    if gpus := gpus_for(devices, nodes):
        cores = min(node.cores // node.gpus for node in nodes if node.gpus)
    else:
        sizes = range(max(node.cores for node in nodes), 0, -1)
        cores = next((size for size in sizes if Share(size, 0).places(nodes) >= count), 1)
    share = Share(threads or max(cores, 1), gpus)
    if (places := share.places(nodes)) < count:
        each = f"{'a GPU and ' if gpus else ''}{share.cores} core{'s' if share.cores > 1 else ''}"
        raise InputError(
            f"The cluster has room for {places} of the {count} replicas, at {each} each. Ask for fewer, or add nodes."
        )
    return share
