"""Set a forked rank up on its GPU."""

import ctypes
import os
import socket
from collections.abc import Mapping

import torch

from flatstep.errors import FlatstepError

_COMPUTE_MODE = 20  # CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
_RESTRICTED_MODES = {2: "prohibited", 3: "exclusive-process"}

# NCCL refuses two ranks on one card of one host. So each rank claims a host of its own, and they talk over loopback.
_ONE_CARD = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
}


def nccl_variables(given: Mapping[str, str], one_card: bool) -> dict[str, str]:
    """What to add to a rank's environment, which is `given`."""
    if one_card:
        return _ONE_CARD | {"NCCL_HOSTID": f"flatstep-rank{given['RANK']}"}
    # NVLS sums inside the switch, in an order that is not fixed.
    return {} if "NCCL_NVLS_ENABLE" in given else {"NCCL_NVLS_ENABLE": "0"}


def claim_gpu(one_card: bool) -> torch.device:
    os.environ.update(nccl_variables(os.environ, one_card))
    index = 0 if one_card else int(os.environ["LOCAL_RANK"])
    try:
        torch.cuda.set_device(index)
        torch.cuda.synchronize()  # makes the context
    except RuntimeError:
        if mode := _RESTRICTED_MODES.get(compute_mode(index)):
            raise FlatstepError(
                f"GPU {index} of {socket.gethostname()} is in {mode} mode, and flatstep runs several processes on "
                "each card. Ask for the default mode (nvidia-smi -c DEFAULT, or your scheduler's option), or run MPS."
            ) from None
        raise
    return torch.device("cuda", index)


def compute_mode(index: int) -> int:
    """The driver answers this without a context."""
    driver, device, mode = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    driver.cuInit(0)
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, device)
    return mode.value


def has_faulted() -> bool:
    """After an illegal access or a failed assertion in a kernel, every CUDA call of the process fails."""
    if not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.current_stream().query()  # does not wait, so a pending collective cannot hang it
    except RuntimeError:
        return True
    return False
