"""The cuda back end's kernels under Triton's interpreter, which has no bfloat16."""

import pytest
import torch
from cuda_operation_checks import OperationChecks
from cuda_support import needs_interpreter

pytestmark = needs_interpreter


@pytest.fixture
def device():
    return torch.device("cpu")


@pytest.fixture
def dtype():
    return torch.float32


class TestInterpreted(OperationChecks):
    pass
