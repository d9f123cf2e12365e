"""Keeps the names by which stored files refer to this package: tests/stored opens such files.

A pickle names the module of each class and function in it, and an exported program names each op
and its arguments. Whatever is renamed gets an entry here.
"""

import sys

from torch_ext._ops import norm, softmax, swiglu
from torch_ext._ops.attention import function as attention
from torch_ext._ops.grouped import function as grouped
from torch_ext._ops.lstm import function as lstm

sys.modules.update(
    {
        "torch_ext.functional._attention": attention,
        "torch_ext.functional._grouped_matmul": grouped,
        "torch_ext.functional._lstm": lstm,
        "torch_ext.functional._rms_norm": norm,
        "torch_ext.functional._softmax_dropout": softmax,
        "torch_ext.functional._swiglu": swiglu,
    }
)
