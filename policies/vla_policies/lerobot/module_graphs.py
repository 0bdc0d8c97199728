"""Graphs for a network of any type. Its own loop keeps state and draws noise, so only modules within it are recorded.

A replay runs none of a module's Python. So a module is recorded only if it takes tensors and constants, gives one
tensor, and changes none of its attributes over a few chunks. Where a module fails that, those within it are tried.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from vla_runtime.models.graphs import Device, Function, NoGraph, checked_graph

CONSTANTS = (type(None), bool, int, float, str)
FEWEST_MODULES = 4  # Replaying a smaller one, with its copies in and out, would save nothing.
MOST_SIGNATURES = 4

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Graphs = dict[Hashable, Function]  # By the signature of the call.


def record_modules(network: nn.Module, run: Callable[[], object], recorder: Device) -> dict[str, Graphs]:
    """The graphs by their module's name. `run` gets a chunk from the network, and the graphs keep the network."""
    device = next(network.parameters()).device
    run()  # What a first call caches is no state.
    before = {name: _attributes(module) for name, module in network.named_modules()}
    calls = _watch(network, run, device)
    stateless = {module for name, module in network.named_modules() if before.get(name) == _attributes(module)}

    def outermost(name: str, module: nn.Module) -> Iterator[tuple[str, Graphs]]:
        if stateless.issuperset(module.modules()) and (graphs := _record(module, calls[module], recorder)):
            yield name, graphs
        else:
            for child_name, child in module.named_children():
                yield from outermost(f"{name}.{child_name}", child)

    return dict(found for name, child in network.named_children() for found in outermost(name, child))


def install(network: nn.Module, graphs_by_module: dict[str, Graphs]) -> None:
    """The network must share its weights with the one that was recorded."""
    device = next(network.parameters()).device
    for name, graphs in graphs_by_module.items():
        module = network.get_submodule(name)
        module.forward = partial(_replay, module.forward, graphs, device)


def _replay(forward: Callable[..., Any], graphs: Graphs, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    graph = graphs.get(_signature((args, kwargs), device))
    if graph is None:
        return forward(*args, **kwargs)
    # The copy is an ordinary tensor, which the caller may write to outside inference mode.
    return graph(*_tensors((args, kwargs))).clone()


def _watch(
    network: nn.Module, run: Callable[[], object], device: torch.device
) -> dict[nn.Module, dict[Hashable, Arguments]]:
    """An example of each kind of call that each large module gets."""
    calls: dict[nn.Module, dict[Hashable, Arguments]] = defaultdict(dict)

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature = _signature((args, kwargs), device)
        if signature is not None and signature not in calls[module] and len(calls[module]) <= MOST_SIGNATURES:
            calls[module][signature] = tree_map_only(Tensor, Tensor.clone, (args, kwargs))

    with ExitStack() as hooks:
        for module in network.modules():
            if len(list(module.modules())) >= FEWEST_MODULES:
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        run()
    return calls


def _record(module: nn.Module, calls: dict[Hashable, Arguments], recorder: Device) -> Graphs:
    """There are none unless each kind of call can be recorded."""
    if len(calls) > MOST_SIGNATURES:
        return {}
    try:
        return {
            signature: checked_graph(recorder, partial(_call, module, example), _tensors(example))
            for signature, example in calls.items()
        }
    except NoGraph:
        return {}


def _call(module: nn.Module, example: Arguments, *tensors: Tensor) -> Tensor:
    """Calls the module as in the example, with other tensors."""
    leaves, structure = tree_flatten(example)
    others = iter(tensors)
    args, kwargs = tree_unflatten([next(others) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)
    result: Tensor = module.forward(*args, **kwargs)
    return result


def _tensors(arguments: Arguments) -> tuple[Tensor, ...]:
    return tuple(leaf for leaf in tree_flatten(arguments)[0] if isinstance(leaf, Tensor))


def _signature(arguments: Arguments, device: torch.device) -> Hashable:
    """All that a graph takes as fixed. It is None for a call that no graph can stand in for."""
    if torch.is_grad_enabled():
        return None
    leaves, structure = tree_flatten(arguments)
    parts: list[Hashable] = [str(structure), torch.is_autocast_enabled(device.type)]
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.device == device:
            parts.append((leaf.shape, leaf.dtype))
        elif isinstance(leaf, CONSTANTS):
            parts.append(leaf)
        else:
            return None
    return tuple(parts)


def _attributes(module: nn.Module) -> dict[str, object]:
    return {name: _identity(value) for name, value in vars(module).items()}


def _identity(value: object) -> object:
    """It changes when the value is replaced, when a container's items are, and when a tensor is written to."""
    if isinstance(value, CONSTANTS):
        return value
    if isinstance(value, dict):
        return [_identity(item) for item in value.values()]
    if isinstance(value, list | tuple | deque):
        return [_identity(item) for item in value]
    if isinstance(value, Tensor) and not value.is_inference():
        return _Same(value), value._version
    return _Same(value)


class _Same:
    """It compares by identity. It holds its value, since a freed value's id may be given to the next."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value
