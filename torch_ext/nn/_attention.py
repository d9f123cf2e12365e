"""A drop-in for torch.nn.MultiheadAttention."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_ext._ops.attention.autograd import BlockInputs, BlockOptions
from torch_ext._ops.attention.block import attention_block
from torch_ext._ops.attention.projections import Projection, project_heads, project_output
from torch_ext._ops.common.arguments import check_optional_tensors, check_tensors
from torch_ext._ops.common.autocast import autocast_type, widen_mask
from torch_ext._ops.common.errors import ArgumentTypeError, ShapeError
from torch_ext.functional import scaled_dot_product_attention, softmax_dropout

_OP = "MultiheadAttention"


class MultiheadAttention(torch.nn.MultiheadAttention):
    """A drop-in for `torch.nn.MultiheadAttention`, with its constructor and `state_dict`.

    Unlike PyTorch's, it needs no `attn_mask` beside `is_causal`, and a query that sees no key gets
    zero probabilities, never NaN.

    Args:
        embed_dim (int): E, the width of the query and the output.
        num_heads (int): H, which must divide E.
        dropout (float): The dropout rate on the attention probabilities, in training mode.
        bias (bool): Whether the input and output projections have biases.
        add_bias_kv (bool): If True, a learned key and value are appended to each sequence.
        add_zero_attn (bool): If True, a key and value of zeros are appended to each sequence.
        kdim (int, optional): The width of `key`. None means E.
        vdim (int, optional): The width of `value`. None means E.
        batch_first (bool): If True, inputs and output are `[batch, length, width]`, and otherwise
            `[length, batch, width]`.
        device (device, optional): The parameters' device.
        dtype (dtype, optional): The parameters' type.

    Example:
        >>> attention = torch_ext.nn.MultiheadAttention(64, 4, dropout=0.1, batch_first=True)
        >>> x = torch.randn(2, 10, 64)
        >>> output, weights = attention(x, x, x, need_weights=False, is_causal=True)
        >>> output.shape, weights
        (torch.Size([2, 10, 64]), None)
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Projects the inputs, attends from Sq queries to Sk keys, and projects the result.

        The shapes are for a batch of B without `batch_first`. One sequence may leave B out. In both
        masks a bool or uint8 **non-zero hides**, and a mask in fp32 or the type of `query` is
        added. Nested tensors go to PyTorch's `forward`, whatever `use_kernels` says.

        Args:
            query (Tensor): `[Sq, B, E]`, of the parameters' type.
            key (Tensor): `[Sk, B, kdim]`, of that type.
            value (Tensor): `[Sk, B, vdim]`, of that type.
            key_padding_mask (Tensor, optional): `[B, Sk]`.
            need_weights (bool): Whether to return the probabilities. That holds all the scores in
                memory and rules out the fused kernels, so **pass False** unless you use them.
            attn_mask (Tensor, optional): `[Sq, Sk]` or `[B * H, Sq, Sk]`.
            average_attn_weights (bool): Whether the returned probabilities are averaged over heads.
            is_causal (bool): If True, query i sees only keys 0 to i. With an `attn_mask` too, it is
                a hint, as in PyTorch: the mask alone applies if there is a `key_padding_mask` or
                `need_weights=True`, and otherwise the mask is ignored.

        Returns:
            `(output, weights)`. `output` has the shape and type of `query`. `weights` is None
            without `need_weights`, and otherwise holds the probabilities after dropout:
            `[B, Sq, Sk]` if averaged, or else `[B, H, Sq, Sk]`. Each appended key adds a column.
        """
        check_tensors(_OP, query=query, key=key, value=value)
        check_optional_tensors(_OP, key_padding_mask=key_padding_mask, attn_mask=attn_mask)
        if query.is_nested or key.is_nested or value.is_nested:
            # TransformerEncoder makes these during inference, for PyTorch's kernel.
            options = (need_weights, attn_mask, average_attn_weights, is_causal)
            return super().forward(query, key, value, key_padding_mask, *options)
        self._check_shapes(query, key, value, key_padding_mask, attn_mask)
        if is_causal and attn_mask is not None:
            # As in PyTorch, attn_mask is ignored unless there is padding or weights are wanted.
            is_causal = key_padding_mask is None and not need_weights
            attn_mask = None if is_causal else attn_mask

        is_self, has_one_memory = query is key and key is value, key is value
        is_batched = query.dim() == 3
        if not is_batched:
            query, key, value = query[None], key[None], value[None]
            key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
        batch_first = self.batch_first or not is_batched
        masks = (key_padding_mask, attn_mask, is_causal)

        weights = None
        has_extra_keys = self.bias_k is not None or self.add_zero_attn
        if has_one_memory and self._qkv_same_embed_dim and not (need_weights or has_extra_keys):
            out = self._fused_block(query, None if is_self else key, batch_first, *masks)
        else:
            heads = self._project_heads(query, key, value, is_self, batch_first)
            context, weights = self._attend_heads(*heads, need_weights, *masks)
            out = project_output(
                context, self.out_proj.weight, self.out_proj.bias, is_batch_first=batch_first
            )
        if weights is not None and average_attn_weights:
            weights = weights.mean(dim=1)
        if is_batched:
            return out, weights
        return out.squeeze(0), None if weights is None else weights.squeeze(0)

    def _fused_block(
        self,
        query: Tensor,
        memory: Tensor | None,
        batch_first: bool,
        padding: Tensor | None,
        mask: Tensor | None,
        is_causal: bool,
    ) -> Tensor:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        memory_weight = memory_bias = None
        if memory is not None:
            rows = [self.embed_dim, 2 * self.embed_dim]
            weight, memory_weight = weight.split(rows)
            if bias is not None:
                bias, memory_bias = bias.split(rows)
        inputs = BlockInputs(
            input=query,
            in_weight=weight,
            in_bias=bias,
            memory=memory,
            memory_weight=memory_weight,
            memory_bias=memory_bias,
            out_weight=self.out_proj.weight,
            out_bias=self.out_proj.bias,
            padding_mask=padding,
            time_mask=mask,
        )
        options = BlockOptions(
            _OP,
            self.num_heads,
            self.dropout,
            is_causal=bool(is_causal),
            is_interleaved=False,
            is_batch_first=batch_first,
        )
        return attention_block(inputs, options, self.training)

    def _project_heads(
        self, query: Tensor, key: Tensor, value: Tensor, is_self: bool, batch_first: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Q, K and V as `[batch, heads, length, head size]`, with the extra keys at the end."""
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if is_self and self._qkv_same_embed_dim:
            projections = [Projection(query, weight, bias, parts=3)]
        else:
            separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
            matrices = weight.chunk(3) if self._qkv_same_embed_dim else separate
            biases = (None, None, None) if bias is None else bias.chunk(3)
            sources = zip((query, key, value), matrices, biases, strict=True)
            projections = [Projection(*source, parts=1) for source in sources]
        q, k, v = project_heads(projections, self.num_heads, is_batch_first=batch_first)

        def append(tensor: Tensor, extra: Tensor) -> Tensor:
            by_head = extra.to(tensor.dtype).view(self.num_heads, 1, self.head_dim)
            return torch.cat([tensor, by_head.expand(tensor.shape[0], -1, -1, -1)], dim=2)

        if self.bias_k is not None and self.bias_v is not None:
            k, v = append(k, self.bias_k), append(v, self.bias_v)
        if self.add_zero_attn:
            k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
        return q, k, v

    def _attend_heads(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        need_weights: bool,
        padding: Tensor | None,
        mask: Tensor | None,
        is_causal: bool,
    ) -> tuple[Tensor, Tensor | None]:
        if extra_keys := (self.bias_k is not None) + self.add_zero_attn:
            padding, mask = (m if m is None else pad(m, (0, extra_keys)) for m in (padding, mask))
        if mask is not None and mask.dim() == 3:
            mask = mask.unflatten(0, (q.shape[0], self.num_heads))
        elif mask is not None:
            mask = mask[None, None]
        p = self.dropout if self.training else 0.0

        if not need_weights:
            if mask is not None and not mask.is_floating_point():
                mask = mask.logical_not()
            context = scaled_dot_product_attention(
                q, k, v, mask, p, is_causal, key_padding_mask=padding
            )
            return context, None
        if padding is not None:
            mask = _merge(mask, padding[:, None, None])
        scores = _product(q * self.head_dim**-0.5, k.mT)
        mask = widen_mask(mask, scores.dtype if q.dtype == torch.float16 else autocast_type(q))
        weights = softmax_dropout(scores, mask, p, is_causal=is_causal).to(v.dtype)
        return weights @ v, weights

    def _check_shapes(
        self, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, mask: Tensor | None
    ) -> None:
        """Here, so that a message speaks of the caller's arguments whichever path they take."""
        if query.dim() not in (2, 3) or not query.dim() == key.dim() == value.dim():
            raise ShapeError(
                f"{_OP}: query, key and value must all have 2 or all have 3 dimensions, but their "
                f"shapes are {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
            )
        time = int(self.batch_first and query.dim() == 3)
        batch = [query.shape[1 - time]] if query.dim() == 3 else []
        queries, keys = query.shape[time], key.shape[time]
        by_key = [*batch, keys] if time else [keys, *batch]
        _check_shape("query", query, [*query.shape[:-1], self.embed_dim], "ending in embed_dim")
        _check_shape("key", key, [*by_key, self.kdim], "with the batch of query, and kdim")
        _check_shape("value", value, [*by_key, self.vdim], "that of key, with vdim")
        if padding is not None:
            _check_mask_type("key_padding_mask", padding)
            _check_shape("key_padding_mask", padding, [*batch, keys], "one for each key")
        if mask is not None:
            _check_mask_type("attn_mask", mask)
            heads = [self.num_heads * (batch[0] if batch else 1)] if mask.dim() > 2 else []
            meaning = "batch * heads, queries, keys" if heads else "queries, keys"
            _check_shape("attn_mask", mask, [*heads, queries, keys], meaning)


def _product(q: Tensor, k: Tensor) -> Tensor:
    """In fp32 for fp16 operands, whose scores can pass 65504."""
    if q.dtype != torch.float16 or q.is_meta:
        return q @ k
    with torch.autocast(q.device.type, enabled=False):
        return q.float() @ k.float()


def _check_shape(name: str, tensor: Tensor, shape: list[int], meaning: str) -> None:
    if list(tensor.shape) != shape:
        raise ShapeError(
            f"{_OP}: {name} must have shape {shape} ({meaning}), but has {list(tensor.shape)}"
        )


def _check_mask_type(name: str, mask: Tensor) -> None:
    if not mask.is_floating_point() and mask.dtype not in (torch.bool, torch.uint8):
        raise ArgumentTypeError(
            f"{_OP}: {name} must be bool, uint8 or a float type, but is {mask.dtype}"
        )


def _merge(first: Tensor | None, second: Tensor) -> Tensor:
    """One mask that hides and adds what the two do."""
    if first is None:
        return second
    if first.is_floating_point() and second.is_floating_point():
        # In fp32, where the sum of two 16-bit floors is still a number.
        return first.to(torch.promote_types(first.dtype, torch.float32)) + second
    if second.is_floating_point():
        first, second = second, first
    return torch.where(second.bool(), -torch.inf if first.is_floating_point() else True, first)
