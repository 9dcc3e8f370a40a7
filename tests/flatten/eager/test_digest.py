import pytest
import torch

from flatstep.workloads.digest import Checksum, Digester

digest = Digester(1, torch.device("cpu"))


@pytest.mark.parametrize("digest", [digest, Checksum(1, torch.device("cpu"))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [4, 200_003])
def test_any_change_of_bytes_shows(digest, dtype, size):
    base = torch.zeros(size, dtype=dtype)
    base[0] = 1
    variants = [base.clone() for _ in range(4)]
    variants[0][[1, 3]] = -0.0
    variants[1][-1] = -0.0
    variants[2][0] = 1 + torch.finfo(dtype).eps
    variants[3] = base.roll(1 << 16 if size > 4 else 1)
    assert len({digest(tensor) for tensor in (base, *variants)}) == 5
    assert digest(base.clone()) == digest(base)


def test_a_nans_payload_is_free_and_its_place_is_not():
    one = torch.tensor([float("nan"), 1.0])
    other = torch.tensor([-1, 0x3F800000], dtype=torch.int32).view(torch.float32)
    assert digest(one) == digest(other) != digest(one.flip(0))
