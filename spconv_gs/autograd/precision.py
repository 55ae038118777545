"""How fp32 is multiplied, as torch's switches and spconv's say."""

import torch

from spconv_gs.backends.base import Precision

# spconv's `constants.SPCONV_ALLOW_TF32`.
tf32_requested = False

# Every layer asks, and torch's public attributes cost the host ten times as much. It came with torch 2.9.
_setting = getattr(torch._C, "_get_fp32_precision_getter", None)


def fp32_precision() -> Precision:
    """Where the switches disagree, the request for accuracy wins."""
    if _setting is None:
        convolutions, products = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    else:
        convolutions, products = _setting("cuda", "conv") == "tf32", _setting("cuda", "matmul") == "tf32"
    if not convolutions:
        return "bf16x6"
    return "tf32" if products or tf32_requested else "bf16x3"
