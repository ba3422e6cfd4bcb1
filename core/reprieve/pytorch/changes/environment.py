"""The facts about a process that can change the order of a sum, and so its rounding."""

from __future__ import annotations

import os
import platform
import sys
from typing import Any

import torch

_LIBRARIES = (
    *("torch", "torchvision", "torchaudio", "numpy", "triton", "flash_attn", "deepspeed"),
    *("lightning", "pytorch_lightning", "torchmetrics", "accelerate", "transformers", "datasets"),
    *("peft", "trl", "timm", "bitsandbytes", "gymnasium"),
)
_VARIABLES = (
    *("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "NCCL_COLLNET_ENABLE"),
    *("NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "MKL_CBWR", "ONEDNN_MAX_CPU_ISA"),
)


def facts() -> dict[str, Any]:
    """Return each fact under its name in a message. Checkpoints store these names."""
    found: dict[str, Any] = {"the version of Python": ".".join(platform.python_version_tuple()[:2])}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[f"the version of {name}"] = str(version)
    found["torch.use_deterministic_algorithms"] = torch.are_deterministic_algorithms_enabled()
    found["the number of threads"] = torch.get_num_threads()
    # To ask a GPU for its name would start CUDA in a job that does not use it.
    if torch.cuda.is_initialized():
        cudnn = torch.backends.cudnn
        found["the device"] = torch.cuda.get_device_name()
        found["the version of cuDNN"] = cudnn.version()
        found["torch.backends.cudnn.benchmark"] = cudnn.benchmark
        found["torch.backends.cudnn.deterministic"] = cudnn.deterministic
        # From torch 2.9 on, the older switch raises if the script has set the newer one.
        matmul = torch.backends.cuda.matmul
        is_tf32 = (
            matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32
        )
        found["the use of TF32"] = is_tf32
    else:
        found["the device"] = f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
    return found | {f"the variable {name}": os.environ.get(name, "unset") for name in _VARIABLES}
