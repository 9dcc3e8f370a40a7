"""The environment variables that flatstep gives its workers, whatever values the user has for them."""


def for_start_up(threads: int) -> dict[str, str]:
    """These say how a worker starts. A training script has values of its own, so no guard may expect the workers'."""
    return {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",  # numpy's, which would start a thread pool before the fork
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # lets imports ask for CUDA without spoiling the fork
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # or torchrun would open one for the workers
        "PYTHONDONTWRITEBYTECODE": "1",
    }
