"""Models of Hugging Face transformers. Imported only when there is one to patch."""

import transformers
from torch.nn import Module

from torch_ext._patch.classes import SkipReasons


def patch(model: Module) -> SkipReasons:
    version = transformers.__version__
    # The oldest that is tested. In 5.0, GPT-2's eager attention had a formula of its own.
    if tuple(map(int, version.split(".")[:2])) < (5, 27):
        reason = f"it needs transformers 5.27 or later, but {version} is installed"
        return {
            id(m): reason for m in model.modules() if isinstance(m, transformers.PreTrainedModel)
        }

    from torch_ext._patch.huggingface import attention, experts, layers

    return layers.patch(model) | experts.patch(model) | attention.patch(model)
