import torch
from torch import Tensor

from torch_ext.functional import rms_norm


class RMSNorm(torch.nn.RMSNorm):
    """A drop-in for `torch.nn.RMSNorm`, which runs `functional.rms_norm`.

    Args:
        normalized_shape (int or sequence of ints): The trailing dimensions that are normalised.
        eps (float, optional): As for `functional.rms_norm`.
        elementwise_affine (bool): Whether there is a `weight`, of shape `normalized_shape`.
        device (device, optional): The weight's device.
        dtype (dtype, optional): The weight's type.

    Example:
        >>> norm = torch_ext.nn.RMSNorm(256, eps=1e-6)
        >>> norm(torch.randn(4, 10, 256, dtype=torch.bfloat16)).dtype
        torch.bfloat16
    """

    def forward(self, x: Tensor) -> Tensor:
        """Normalises the trailing dimensions.

        Args:
            x (Tensor): `[..., *normalized_shape]`, in fp16, bf16, fp32 or fp64, whatever the
                weight's type.

        Returns:
            A tensor with the shape and type of `x`.
        """
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
