"""Apex's two attention modules, with its parameter names and per-head packing."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_ext._ops.attention.autograd import BlockInputs, BlockOptions
from torch_ext._ops.attention.block import attention_block
from torch_ext._ops.common.arguments import check_optional_tensors, check_tensors

# `impl` chooses how the norm's parameters are spelled, and nothing else.
_NORM_NAMES = {
    "fast": ("lyr_nrm_gamma_weights", "lyr_nrm_beta_weights"),
    "default": ("lyr_nrm.weight", "lyr_nrm.bias"),
}


class _ApexAttention(torch.nn.Module):
    """What the two share. `projections` maps each weight's name to its bias's and its rows / E."""

    mask_additive = False
    out_proj_weight: Parameter
    out_proj_bias: Parameter | None
    lyr_nrm: torch.nn.LayerNorm | None
    lyr_nrm_gamma_weights: Parameter | None
    lyr_nrm_beta_weights: Parameter | None

    def __init__(
        self,
        projections: dict[str, tuple[str, int]],
        embed_dim: int,
        num_heads: int,
        dropout: float,
        bias: bool,
        include_norm_add: bool,
        impl: str,
        **factory: Any,
    ) -> None:
        super().__init__()
        op = type(self).__name__
        if num_heads <= 0 or embed_dim <= 0 or embed_dim % num_heads != 0:
            raise ValueError(
                f"{op}: embed_dim must be a positive multiple of num_heads, "
                f"but they are {embed_dim} and {num_heads}"
            )
        if not 0 <= dropout <= 1:
            raise ValueError(f"{op}: dropout must be between 0 and 1, but is {dropout}")
        if impl not in _NORM_NAMES:
            raise ValueError(f'{op}: impl must be "fast" or "default", but is {impl!r}')
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.bias, self.include_norm_add, self.impl = bias, include_norm_add, impl
        self.head_dim = embed_dim // num_heads
        self.scaling = self.head_dim**-0.5

        def register(name: str, exists: bool, *shape: int) -> None:
            self.register_parameter(
                name, Parameter(torch.empty(shape, **factory)) if exists else None
            )

        self._projections = {**projections, "out_proj_weight": ("out_proj_bias", 1)}
        for name, (_, parts) in self._projections.items():
            register(name, True, parts * embed_dim, embed_dim)
        for name, parts in self._projections.values():
            register(name, bias, parts * embed_dim)
        for name in _NORM_NAMES["fast"]:
            register(name, include_norm_add and impl == "fast", embed_dim)
        has_module = include_norm_add and impl == "default"
        self.lyr_nrm = torch.nn.LayerNorm(embed_dim, **factory) if has_module else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.sqrt(3 / self.embed_dim)
        for weight, (bias, _) in self._projections.items():
            torch.nn.init.uniform_(getattr(self, weight), -bound, bound)
            if self.bias:
                torch.nn.init.zeros_(getattr(self, bias))
        gamma, beta = self._norm_weights()
        if gamma is not None and beta is not None:
            torch.nn.init.ones_(gamma)
            torch.nn.init.zeros_(beta)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool | None = None,
    ) -> tuple[Tensor, None]:
        """Attends from Sq queries to Sk keys, in a time-major batch of B.

        Args:
            query (Tensor): `[Sq, B, E]`, of the parameters' type.
            key (Tensor or None): For `EncdecMultiheadAttn`, `[Sk, B, E]` of that type, from which
                both keys and values are projected. `SelfMultiheadAttn` ignores it.
            value (Tensor or None): Ignored.
            key_padding_mask (Tensor, optional): `[B, Sk]`, in bool or uint8: **non-zero hides**.
                With `mask_additive` it is in fp32 or the type of `query`, and is added.
            need_weights (bool): Ignored.
            attn_mask (Tensor, optional): `[Sq, Sk]`, in bool or uint8: **non-zero hides**.
            is_training (bool, optional): Whether dropout applies. None follows `train()` and
                `eval()`.

        Returns:
            `(output, None)`. `output` has the shape and type of `query`.
        """
        op = type(self).__name__
        check_tensors(op, query=query)
        check_optional_tensors(op, key_padding_mask=key_padding_mask, attn_mask=attn_mask)
        if (
            key_padding_mask is not None
            and key_padding_mask.is_floating_point() != self.mask_additive
        ):
            kind = "a float tensor with" if self.mask_additive else "bool or uint8 without"
            raise TypeError(
                f"{op}: key_padding_mask must be {kind} mask_additive, "
                f"but is {key_padding_mask.dtype}"
            )
        if attn_mask is not None and attn_mask.is_floating_point():
            raise TypeError(f"{op}: attn_mask must be bool or uint8, but is {attn_mask.dtype}")
        gamma, beta = self._norm_weights()
        inputs = BlockInputs(
            input=query,
            **self._in_projections(key),
            out_weight=self.out_proj_weight,
            out_bias=self.out_proj_bias,
            gamma=gamma,
            beta=beta,
            padding_mask=key_padding_mask,
            time_mask=attn_mask,
        )
        options = BlockOptions(op, self.num_heads, self.dropout, scale=self.scaling)
        training = self.training if is_training is None else bool(is_training)
        return attention_block(inputs, options, training), None

    def extra_repr(self) -> str:
        names = ("embed_dim", "num_heads", "dropout", "bias", "include_norm_add")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _in_projections(self, key: Tensor | None) -> dict[str, Any]:
        """The fields of `BlockInputs` for the projections to Q, K and V."""
        raise NotImplementedError

    def _norm_weights(self) -> tuple[Tensor | None, Tensor | None]:
        if self.lyr_nrm is not None:
            return self.lyr_nrm.weight, self.lyr_nrm.bias
        return self.lyr_nrm_gamma_weights, self.lyr_nrm_beta_weights

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # load_state_dict hands over a copy, from which it then serves the children.
        for names in _NORM_NAMES.values() if self.include_norm_add else ():
            for name, own in zip(names, _NORM_NAMES[self.impl], strict=True):
                if prefix + name in state_dict and prefix + own not in state_dict:
                    state_dict[prefix + own] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class SelfMultiheadAttn(_ApexAttention):
    """Apex's self-attention with its projections, and optionally a layer norm and a residual.

    The parameters have Apex's names and layout: the rows of `in_proj_weight` are ordered as
    `[heads, 3, head size]`, which is not PyTorch's order.

    Args:
        embed_dim (int): E, the width of the input and the output.
        num_heads (int): The number of heads, which must divide E.
        dropout (float): The dropout rate on the attention probabilities, and with
            `include_norm_add` also on the output projection's result.
        bias (bool): Whether the projections have biases.
        include_norm_add (bool): If True, the output is
            `query + dropout(attention(layer_norm(query)))`.
        impl (str): `"fast"` or `"default"`. It chooses only the names of the norm's parameters, and
            a checkpoint with either loads.
        separate_qkv_params (bool): If True, `q_weight`, `k_weight` and `v_weight` replace
            `in_proj_weight`, and likewise for the biases.
        mask_additive (bool): If True, `key_padding_mask` is a float mask that is added.
        device (device, optional): The parameters' device.
        dtype (dtype, optional): The parameters' type.

    Example:
        >>> block = torch_ext.nn.SelfMultiheadAttn(64, 4, dropout=0.1, include_norm_add=True)
        >>> x = torch.randn(10, 2, 64)  # length, batch, width
        >>> padding = torch.arange(10) >= torch.tensor([[7], [10]])
        >>> output, _ = block(x, None, None, key_padding_mask=padding)
        >>> output.shape
        torch.Size([10, 2, 64])
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
        separate_qkv_params: bool = False,
        mask_additive: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        separate = {f"{part}_weight": (f"{part}_bias", 1) for part in "qkv"}
        projections = separate if separate_qkv_params else {"in_proj_weight": ("in_proj_bias", 3)}
        super().__init__(
            projections,
            embed_dim,
            num_heads,
            dropout,
            bias,
            include_norm_add,
            impl,
            device=device,
            dtype=dtype,
        )
        self.separate_qkv_params, self.mask_additive = separate_qkv_params, mask_additive

    def _in_projections(self, key: Tensor | None) -> dict[str, Any]:
        if not self.separate_qkv_params:
            return {"in_weight": self.in_proj_weight, "in_bias": self.in_proj_bias}
        return {
            "in_weight": self._pack("weight"),
            "in_bias": self._pack("bias") if self.bias else None,
        }

    def _pack(self, kind: str) -> Tensor:
        parts = [
            getattr(self, f"{part}_{kind}").unflatten(0, (self.num_heads, -1)) for part in "qkv"
        ]
        return torch.stack(parts, dim=1).flatten(0, 2)


class EncdecMultiheadAttn(_ApexAttention):
    """Apex's cross-attention with its projections, and optionally a layer norm and a residual.

    The parameters have Apex's names and layout: the rows of `in_proj_weight_kv` are ordered as
    `[heads, 2, head size]`.

    Args:
        embed_dim (int): E, the width of both inputs and the output.
        num_heads (int): The number of heads, which must divide E.
        dropout (float): As for `SelfMultiheadAttn`.
        bias (bool): Whether the projections have biases.
        include_norm_add (bool): If True, the output is
            `query + dropout(attention(layer_norm(query), key))`.
        impl (str): As for `SelfMultiheadAttn`.
        device (device, optional): The parameters' device.
        dtype (dtype, optional): The parameters' type.

    Example:
        >>> block = torch_ext.nn.EncdecMultiheadAttn(64, 4)
        >>> x, memory = torch.randn(10, 2, 64), torch.randn(12, 2, 64)
        >>> output, _ = block(x, memory, memory)
        >>> output.shape
        torch.Size([10, 2, 64])
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        projections = {
            "in_proj_weight_q": ("in_proj_bias_q", 1),
            "in_proj_weight_kv": ("in_proj_bias_kv", 2),
        }
        super().__init__(
            projections,
            embed_dim,
            num_heads,
            dropout,
            bias,
            include_norm_add,
            impl,
            device=device,
            dtype=dtype,
        )

    def _in_projections(self, key: Tensor | None) -> dict[str, Any]:
        check_tensors(type(self).__name__, key=key)
        return {
            "in_weight": self.in_proj_weight_q,
            "in_bias": self.in_proj_bias_q,
            "memory": key,
            "memory_weight": self.in_proj_weight_kv,
            "memory_bias": self.in_proj_bias_kv,
        }
