"""The vision passes that are recorded on a GPU, with a stand-in for its graphs."""

import pytest
import torch
from cuda_vision_checks import VisionChecks
from taping import Taping


class TestTaped(VisionChecks):
    @pytest.fixture
    def device(self):
        return torch.device("cpu")

    @pytest.fixture
    def recording_device(self):
        return Taping()
