"""What a build without nvcc says to a CUDA tensor. Any build can show it, even with no GPU."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.devices import ROOT
from tests.support.observe import run_python


def link_swiglu_without_cuda(library):
    """The build's own objects, but for the one that knows about devices."""
    objects = [
        ROOT / f"build/objects/csrc/ops/{name}.o" for name in ("swiglu/swiglu", "common/call")
    ]
    if not all(path.exists() for path in objects):
        pytest.skip("needs the objects of a build in place")
    home = Path(torch.__file__).parent
    options = ["-std=c++20", "-shared", "-fPIC", "-DTORCH_EXT_WITH_CUDA=0", "-Icsrc"]
    libraries = [f"-I{home}/include", f"-L{home}/lib", "-ltorch_cpu", "-lc10", "-Wl,-z,lazy"]
    sources = ["csrc/ops/common/device.cpp", *objects]
    subprocess.run(
        [os.environ.get("CXX", "c++"), *options, *sources, *libraries, "-o", library],
        cwd=ROOT,
        check=True,
    )


def test_the_message_names_the_cause_and_the_cure(tmp_path):
    link_swiglu_without_cuda(tmp_path / "hollow.so")
    # The kernels are missing, so the library is bound lazily. The tensor points to nothing.
    run = run_python(f"""
        import ctypes, os, torch
        from torch import _C
        ctypes.pythonapi.dlopen(b"{tmp_path}/hollow.so", os.RTLD_LAZY)
        device = torch.device("cuda", 0)
        layout = dict(size=(0, 2), stride=(2, 1), storage_offset=0, dtype=torch.float32)
        x = _C._construct_CUDA_Tensor_From_Storage_And_Metadata(
            dict(nbytes=0, data_ptr=0, device=device, **layout),
            _C._construct_storage_from_data_pointer(0, device, 0),
        )
        torch.ops.torch_ext.swiglu_packed_forward(x)
    """)
    assert re.search(r"swiglu_packed: cannot run on cuda.*nvcc.*TORCH_EXT_CUDA=1", run.stderr)
