"""How a GPU's graphs are recorded, with stand-ins for torch's CUDA calls."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from vla_runtime.backends.cuda import device
from vla_runtime.models.graphs import recorder_on


@pytest.fixture
def events():
    return []


@pytest.fixture
def gpu(monkeypatch, events):
    """As in torch 2.9, the first capture makes the random generator's seed, and every capture writes to it."""
    seeds = []

    @contextmanager
    def capture(*_, **__):
        if not seeds:
            seeds.append(torch.empty(1))
        seeds[0].fill_(0)
        events.append("begin")
        yield
        events.append("end")

    stream = SimpleNamespace(wait_stream=lambda other: None)
    stand_ins = {
        "get_device_properties": lambda _: SimpleNamespace(multi_processor_count=1, shared_memory_per_block_optin=0),
        "Stream": lambda _: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "device": nullcontext,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda _: None,
        "graph_pool_handle": lambda: None,
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: events.append("replay")),
        "graph": capture,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(device, "_IMMORTAL_GRAPHS", [])
    return device.Gpu(torch.device("cuda:0"))


def test_a_decoder_is_recorded_after_a_vision_pass(gpu, events):
    """The vision pass is recorded from inside inference mode, and the decoder from outside it."""
    assert recorder_on(gpu)(torch.ones_like, torch.zeros(3)) is not torch.ones_like
    gpu.record(lambda: None)
    assert events.count("end") == 2


def test_a_graph_is_rehearsed_before_its_recording_and_replayed_after_it(gpu, events):
    gpu.record(lambda: events.append("work"))
    assert events == ["work", "begin", "work", "end", "replay"]
