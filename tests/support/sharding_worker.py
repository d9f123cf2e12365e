"""One of two ranks: shards a patched model in each way, and compares it with a whole stock one."""

import copy
import sys
from functools import partial

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

import torch_ext
from tests.support.language_models import batch, build
from tests.support.observe import OpCalls
from tests.support.ranks import run_checks

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(model):
    return [whole(each.grad) for each in model.parameters() if each.grad is not None]


def ops_of(seen):
    return {op.__name__.split(".")[0] for op, _, _ in seen.calls}


def data_parallel(mesh, family, is_fsdp, layout="right"):
    """Each rank has another number of real tokens."""
    plain = build(family).to(mesh.device_type)
    patched = copy.deepcopy(plain)
    torch_ext.patch(patched, unpad=layout == "right")
    if is_fsdp:
        for layer in patched.modules():
            if type(layer).__name__.endswith("Layer"):
                fully_shard(layer, mesh=mesh)
    wrapped = fully_shard(patched, mesh=mesh) if is_fsdp else DistributedDataParallel(patched)

    def loss(model, rank):
        inputs = batch(layout, seed=rank)
        del inputs["use_cache"]
        inputs = {name: each[rank:].to(mesh.device_type) for name, each in inputs.items()}
        if "attention_mask" in inputs:
            inputs["labels"] = inputs["labels"].masked_fill(inputs["attention_mask"] == 0, -100)
        return model(**inputs, use_cache=False).loss

    with OpCalls("torch_ext") as seen:
        found = loss(wrapped, mesh.get_rank())
    assert any(name.startswith("varlen") for name in ops_of(seen))
    found.backward()
    ((loss(plain, 0) + loss(plain, 1)) / 2).backward()
    assert_close(gradients(patched), gradients(plain))


def tensor_parallel(mesh, patches_first):
    """Heads and the MLP's columns are sharded, and the MLP's activations stay DTensors."""
    plain = build("llama").to(mesh.device_type)
    patched = copy.deepcopy(plain)
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel(use_local_output=False) for name in ("gate", "up")}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    if patches_first:
        torch_ext.patch(patched)
    for layer in patched.model.layers:
        parallelize_module(layer, mesh, plan)
    assert torch_ext.patch(patched).skipped == {}
    inputs = {k: v.to(mesh.device_type) for k, v in batch("left").items() if k != "use_cache"}
    with OpCalls("torch_ext") as seen:
        found = patched(**inputs)
    assert ops_of(seen) >= {"attention_forward", "rms_norm_forward", "swiglu_forward"}
    expected = plain(**inputs)
    assert_close(found.logits, expected.logits)
    (found.loss + expected.loss).backward()
    assert_close(gradients(patched), gradients(plain))


def sequence_parallel(mesh):
    layer = build("llama").model.layers[0]
    plain = torch.nn.Sequential(layer.input_layernorm, torch.nn.RMSNorm(32), layer.mlp)
    patched = copy.deepcopy(plain.to(mesh.device_type))
    assert len(torch_ext.patch(patched).patched) == 3
    plan = {"0": SequenceParallel(), "1": SequenceParallel()}
    plan["2"] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    plan |= {"2.gate_proj": ColwiseParallel(), "2.up_proj": ColwiseParallel()}
    parallelize_module(patched, mesh, plan | {"2.down_proj": RowwiseParallel()})
    x = torch.randn(2, 6, 32).to(mesh.device_type)
    with OpCalls("torch_ext") as seen:
        found = patched(x.chunk(2, dim=1)[mesh.get_rank()])
    assert [op.__name__ for op, _, _ in seen.calls].count("rms_norm_forward.default") == 2
    expected = plain(x)
    assert_close(found, expected)
    (found.sin().sum() + expected.sin().sum()).backward()
    assert_close(gradients(patched), gradients(plain))


def under_context_parallelism(mesh, family):
    """On the CPU, PyTorch's runs only with the MATH backend and no causal mask."""
    if family == "llama":
        plain = build("llama", head="", num_key_value_heads=4, is_causal=False)
    else:
        plain = torch.nn.TransformerEncoderLayer(32, 2, 16, 0.0, batch_first=True)
    patched = copy.deepcopy(plain.to(mesh.device_type))
    torch_ext.patch(patched, unpad=True)

    def run(model, x, positions):
        if family != "llama":
            return model(x)
        return model(
            inputs_embeds=x,
            position_ids=positions,
            attention_mask=torch.ones_like(positions),
            use_cache=False,
        )[0]

    x = torch.randn(2, 8, 32).to(mesh.device_type)
    positions = torch.arange(8, device=x.device).repeat(2, 1)
    expected = run(plain, x, positions)
    backend = SDPBackend.MATH if x.is_cpu else SDPBackend.EFFICIENT_ATTENTION
    with (
        sdpa_kernel(backend),
        context_parallel(mesh, buffers=[x, positions], buffer_seq_dims=[1, 1]),
    ):
        found, own = run(patched, x, positions), positions[0].clone()
        found.sin().sum().backward()
    assert len(own) == 4
    assert_close(found, expected[:, own])
    expected.sin().sum().backward()
    for gradient in gradients(patched):
        distributed.all_reduce(gradient)
    assert_close(gradients(patched), gradients(plain))


CHECKS = {
    "unpadded under DDP": partial(data_parallel, family="bert", is_fsdp=False),
    "unpadded BERT under FSDP2": partial(data_parallel, family="bert", is_fsdp=True),
    "unpadded Llama under FSDP2": partial(data_parallel, family="llama", is_fsdp=True),
    "documents under FSDP2": partial(data_parallel, family="llama", is_fsdp=True, layout="packed"),
    "patched, then tensor-parallel": partial(tensor_parallel, patches_first=True),
    "tensor-parallel, then patched": partial(tensor_parallel, patches_first=False),
    "sequence parallelism": sequence_parallel,
    "Llama under context parallelism": partial(under_context_parallelism, family="llama"),
    "torch.nn under context parallelism": partial(under_context_parallelism, family="torch.nn"),
}

if __name__ == "__main__":
    run_checks(CHECKS, *sys.argv[1:])
