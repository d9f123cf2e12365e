import torch
from torch import Tensor

from torch_ext.functional import swiglu_packed


class SwiGLU(torch.nn.Module):
    """`functional.swiglu_packed` as a module. It has no parameters.

    Args:
        device (device, optional): Ignored; every module of `torch_ext.nn` accepts it.
        dtype (dtype, optional): Ignored likewise.

    Example:
        >>> from torch.nn import Linear, Sequential
        >>> mlp = Sequential(Linear(64, 2 * 256), torch_ext.nn.SwiGLU(), Linear(256, 64))
        >>> mlp(torch.randn(8, 64)).shape
        torch.Size([8, 64])
    """

    def __init__(
        self, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        """Gates the second half of the last dimension by the first.

        Args:
            x (Tensor): `[..., 2H]` with the **gate first**, in fp16, bf16, fp32 or fp64.

        Returns:
            `[..., H]`, of the type of `x`.
        """
        return swiglu_packed(x)
