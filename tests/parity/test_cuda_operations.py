"""The cuda back end's kernels under Triton's interpreter, which has no bfloat16."""

import pytest
import torch
from cuda_operation_checks import ATTENTION, SIZES, OperationChecks, Pair
from cuda_support import needs_interpreter

pytestmark = needs_interpreter


@pytest.fixture
def device():
    return torch.device("cpu")


@pytest.fixture
def dtype():
    return torch.float32


class TestInterpreted(OperationChecks):
    def test_attention_in_16_bits_with_its_longer_runs_of_keys(self, device):
        segments, window = ATTENTION["decoding"]
        self.check_attention(Pair(device, torch.float16, segments, multiprocessors=24), SIZES, window)
