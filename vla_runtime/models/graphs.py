"""Records a call of fixed shapes, such as a vision tower's, as a CUDA graph."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vla_runtime.backends.choose import make_backend
from vla_runtime.backends.cuda.device import Device, Gpu
from vla_runtime.errors import named

__all__ = [
    "Device",
    "Function",
    "NoGraph",
    "Record",
    "checked_graph",
    "graphed",
    "recorder_for",
    "recorder_on",
    "recording_device",
]

MAY_UPLOAD = (torch.tensor, torch.as_tensor, Tensor.new_tensor, Tensor.to, Tensor.cuda)
Function = Callable[..., Tensor]  # It takes tensors on the device, and reads nothing back from it.
Record = Callable[..., Function]  # It takes a function and example inputs, and gives a function to call instead.


def recorder_for(backend: str, device: torch.device) -> Record | None:
    """None where calls are not recorded."""
    if backend != "cuda" or device.type != "cuda":
        return None
    return recorder_on(Gpu(device))


def recording_device(backend: str, device: torch.device) -> Device | None:
    """What records graphs under the back end that the user named, if it has any."""
    return (
        None if backend != "cuda" and device.type != "cuda" else make_backend(backend, device, torch.float32).recorder
    )


def recorder_on(device: Device) -> Record:
    return lambda function, *examples: graphed(device, function, examples, "The vision tower")


class NoGraph(Exception):
    """It says what the call's graph did wrong."""


def graphed(device: Device, function: Function, examples: tuple[Tensor, ...], name: str) -> Function:
    """Without a graph to trust, it says so and gives the plain call back."""
    try:
        return checked_graph(device, function, examples)
    except NoGraph as problem:
        logging.getLogger(__name__).warning("%s runs without a graph, which is slower: it %s.", name, problem)
        return function


@torch.inference_mode()
def checked_graph(device: Device, function: Function, examples: tuple[Tensor, ...]) -> Function:
    """The graph is trusted only if it equals the plain call on other inputs."""
    try:
        call = GraphedCall(device, function, examples)
        others = [_other_values(example) for example in examples]
        expected = function(*others).float()
        if (call(*others).float() - expected).norm() <= 0.01 * expected.norm():
            return call
    except Exception as error:  # The call may read a value back, or its graph may not fit the device.
        raise NoGraph(f"could not be recorded ({named(error)})") from error
    raise NoGraph("differs from the plain call")


class HostConstants(TorchFunctionMode):
    """A copy from the host cannot be recorded, and stock networks make small ones everywhere.

    So each is kept from a first run, and handed back in order in the later ones. That is right only if none depends
    on the inputs, which is why a graph is compared with the plain call.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kept: list[Tensor | None] = []
        self._replayed: Iterator[Tensor | None] | None = None

    def again(self) -> Self:
        self._replayed = iter(self._kept)
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in MAY_UPLOAD:
            return func(*args, **kwargs)
        if self._replayed is not None:
            kept = next(self._replayed)
            return func(*args, **kwargs) if kept is None else kept.clone()  # The caller may write to it.
        result = func(*args, **kwargs)
        source = args[func is Tensor.new_tensor] if args else None
        is_upload = not isinstance(source, Tensor) or (source.is_cpu and not result.is_cpu)
        self._kept.append(result.clone() if is_upload else None)
        return result


class GraphedCall:
    def __init__(self, device: Device, function: Function, examples: tuple[Tensor, ...]) -> None:
        self._device = device
        self._function = function
        self._inputs = [example.clone() for example in examples]
        self._output = torch.empty_like(function(*self._inputs))  # What a first call caches is thus out of the way.
        self._constants = HostConstants()
        with self._constants:
            function(*self._inputs)
        self._replay = device.record(self._work)

    def _work(self) -> None:
        with self._constants.again():
            self._output.copy_(self._function(*self._inputs))

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        if any(new.shape != recorded.shape for new, recorded in zip(inputs, self._inputs, strict=True)):
            return self._function(*inputs)
        with self._device.current():
            for new, recorded in zip(inputs, self._inputs, strict=True):
                recorded.copy_(new)
            self._replay()
            return self._output.clone()


def _other_values(example: Tensor) -> Tensor:
    """Floats and pixels get random values. Other integers may be indices, so they stay as they are."""
    random = torch.rand(example.shape, generator=torch.Generator().manual_seed(0))
    if example.is_floating_point():
        return (2 * random - 1).to(example)
    return (255 * random).to(example) if example.dtype == torch.uint8 else example
