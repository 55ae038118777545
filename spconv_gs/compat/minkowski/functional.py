"""`torch.nn.functional` on the rows of a sparse tensor or a field. Losses return plain tensors."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional as _torchs

from spconv_gs.compat.minkowski.rows import Rows, check_rows

_ROW_WISE = """threshold relu hardtanh hardswish relu6 elu selu celu leaky_relu prelu rrelu glu gelu logsigmoid
hardshrink tanhshrink softsign softplus softmin softmax softshrink gumbel_softmax log_softmax tanh sigmoid hardsigmoid
silu batch_norm normalize linear dropout alpha_dropout"""
_LOSSES = """binary_cross_entropy binary_cross_entropy_with_logits poisson_nll_loss cross_entropy hinge_embedding_loss
kl_div l1_loss mse_loss multilabel_margin_loss multilabel_soft_margin_loss multi_margin_loss nll_loss smooth_l1_loss
soft_margin_loss"""


def _on_features(name: str, keeps_rows: bool) -> Callable[..., Any]:
    plain = getattr(_torchs, name)

    def function(input: Rows, *args: Any, **kwargs: Any) -> Any:
        check_rows(input, name)
        result = plain(input._F, *args, **kwargs)
        return input._with_features(result) if keeps_rows else result

    # Pickle finds a function by these.
    function.__name__ = function.__qualname__ = name
    return function


globals().update({name: _on_features(name, True) for name in _ROW_WISE.split()})
globals().update({name: _on_features(name, False) for name in _LOSSES.split()})
