import pytest
import torch

# make test-gpu runs the slow ones too: they are slow only in the emulation.
DTYPES = [torch.bfloat16, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.float16, torch.float32))]
