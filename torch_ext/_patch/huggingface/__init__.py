"""Models of Hugging Face transformers. Imported only when there is one to patch."""

import transformers
from torch.nn import Module

from torch_ext._patch.classes import SkipReasons


def _is_supported() -> bool:
    return tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


def patch(model: Module, unpad: bool) -> SkipReasons:
    if not _is_supported():
        reason = f"it needs transformers 5.27 or later, but {transformers.__version__} is installed"
        return {
            id(m): reason for m in model.modules() if isinstance(m, transformers.PreTrainedModel)
        }

    from torch_ext._patch.huggingface import attention, experts, layers, models

    reasons = layers.patch(model) | experts.patch(model) | attention.patch(model)
    return reasons | models.patch(model, unpad)


def unpatch(model: Module) -> None:
    if _is_supported():
        from torch_ext._patch.huggingface import attention, experts, unpadding

        unpadding.remove_hooks(model)
        attention.REGISTRY.unmark(model)
        experts.REGISTRY.unmark(model)


def head_sizes(model: Module) -> dict[int, int]:
    """By its id, the head size of each attention module that runs "sdpa"."""
    sizes = {}
    for module in model.modules():
        if getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa":
            for name in ("head_dim", "attention_head_size", "key_value_proj_dim"):
                if isinstance(size := getattr(module, name, None), int):
                    sizes[id(module)] = size
    return sizes
