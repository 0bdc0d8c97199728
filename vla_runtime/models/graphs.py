"""Records a call of fixed shapes, such as a vision tower's, as a CUDA graph."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from vla_runtime.backends.cuda.device import Device, Gpu
from vla_runtime.errors import named

Function = Callable[..., Tensor]  # It takes tensors on the device, and reads nothing back from it.
Record = Callable[..., Function]  # It takes a function and example inputs, and gives a function to call instead.


def recorder_for(backend: str, device: torch.device) -> Record | None:
    """None where calls are not recorded."""
    if backend != "cuda" or device.type != "cuda":
        return None
    return recorder_on(Gpu(device))


def recorder_on(device: Device) -> Record:
    return lambda function, *examples: graphed(device, function, examples)


@torch.inference_mode()
def graphed(device: Device, function: Function, examples: tuple[Tensor, ...]) -> Function:
    """The graph is trusted only if it equals the plain call on other inputs. Otherwise the plain call is given back."""
    try:
        call = GraphedCall(device, function, examples)
        others = [_other_values(example) for example in examples]
        expected = function(*others).float()
        if (call(*others).float() - expected).norm() <= 0.01 * expected.norm():
            return call
        problem = "differs from the plain call"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Reading a value back, for one, cannot be recorded.
        problem = f"could not be recorded ({named(error)})"
    logging.getLogger(__name__).warning("Images are encoded without a graph, which is slower: it %s.", problem)
    return function


class GraphedCall:
    def __init__(self, device: Device, function: Function, examples: tuple[Tensor, ...]) -> None:
        self._device = device
        self._function = function
        self._inputs = [example.clone() for example in examples]
        self._output = torch.empty_like(function(*self._inputs))
        self._replay = device.record(lambda: self._output.copy_(function(*self._inputs)))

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
