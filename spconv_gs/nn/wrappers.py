"""Sees through the modules in which torch's tools wrap a layer."""

from torch import nn

# FullyShardedDataParallel, checkpoint_wrapper and torch.compile.
_CHILDREN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def unwrapped(module: nn.Module) -> nn.Module:
    children = module._modules
    if len(children) == 1:
        for name, child in children.items():
            if name in _CHILDREN and child is not None:
                return unwrapped(child)
    return module
