"""Has each convolution finish the elementwise steps that follow it. In training, a batch norm does so too."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from spconv_gs.inference.calls import Call
from spconv_gs.inference.steps import Activation, Add, Convolution, Scale, Step
from spconv_gs.inference.values import Value


def fused(steps: list[Step], results: Iterable[Value], trains: bool) -> tuple[list[Step], Counter[str]]:
    """Also counts the convolutions, and the steps of each kind that were folded away."""
    readers: dict[Value, list[Step | None]] = defaultdict(list)
    for step in steps:
        for value in step.reads:
            readers[value].append(step)
    for value in results:
        readers[value].append(None)
    order, counts = list(steps), Counter[str]()
    for step in steps:
        if step in order and (isinstance(step, Convolution) or (trains and isinstance(step, Scale))):
            counts["convolutions"] += getattr(step, "map", None) is not None
            while len(readers[step.out]) == 1 and (following := readers[step.out][0]) in order:
                start, end = order.index(step), order.index(following)
                # It moves to the other's place, where all that this reads is ready.
                if any(getattr(between, "mutates", None) for between in order[start:end]):
                    break
                if not (kind := _absorb(step, following, trains)):
                    break
                counts[kind] += 1
                step.out, order[end] = following.writes[0], step
                del order[start]
    return order, counts


def _absorb(step: Scale, following: Step, trains: bool) -> str | None:
    if isinstance(following, Call):
        return "copies" if following.name in ("clone", "detach") and not trains else None
    if step.activation is not None:
        return None
    if isinstance(following, Activation):
        step.activation = following.function
        return "activations"
    if step.residual is not None:
        return None
    if isinstance(following, Add):
        step.residual = following.second if following.first is step.out else following.first
        return "residuals"
    if type(following) is not Scale or following.features is not step.out or following.residual or following.activation:
        return None
    if trains and any(term.eps is not None for term in step.terms):
        return None
    step.terms = step.terms + following.terms
    return "norms"
