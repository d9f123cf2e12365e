"""Where the examples train."""

import torch

from torch_ext._build_info import CPU_CAPABILITY, CUDA_VERSION


def choose_device() -> torch.device:
    if torch.cuda.is_available() and CUDA_VERSION:
        return torch.device("cuda")
    reason = "there is no GPU" if CUDA_VERSION else "this build is for the CPU only"
    print(f"Left out: the CUDA kernels, because {reason}. The CPU's are built as {CPU_CAPABILITY}.")
    return torch.device("cpu")
