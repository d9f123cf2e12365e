"""The 8-bit formats of a quantised gradient, and the types that store them."""

from enum import IntEnum

import torch


class _Format(IntEnum):
    """HiFloat8, Ascend's 8-bit float format, as a `dst_type` or `src_type`.

    torch has no dtype for it, so its codes are stored as uint8. The constant equals 290, which is
    Ascend's number for the type.

    Example:
        >>> codes = torch.tensor([0x00, 0x08, 0x88], dtype=torch.uint8)
        >>> torch_ext.functional.dequantize(codes, 1.0, src_type=torch_ext.hifloat8)
        tensor([ 0.,  1., -1.])
    """

    hifloat8 = 290

    def __repr__(self) -> str:
        return f"torch_ext.{self.name}"


hifloat8 = _Format.hifloat8

CodeType = torch.dtype | int | None

_STORAGE: dict[CodeType, torch.dtype] = {
    None: torch.int8,
    1: torch.int8,
    torch.int8: torch.int8,
    hifloat8: torch.uint8,
    torch.float8_e4m3fn: torch.float8_e4m3fn,
    torch.float8_e5m2: torch.float8_e5m2,
}


def storage_type(op: str, name: str, code_type: CodeType) -> torch.dtype:
    if not isinstance(code_type, CodeType) or code_type not in _STORAGE:
        raise ValueError(
            f"{op}: {name} must be torch.int8, torch_ext.hifloat8, torch.float8_e4m3fn or "
            f"torch.float8_e5m2, but is {code_type!r}"
        )
    return _STORAGE[code_type]
