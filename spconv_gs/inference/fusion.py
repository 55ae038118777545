"""Has each convolution, and each elementwise step that is left over, finish the elementwise steps that follow it."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable

from torch import Tensor

from spconv_gs.inference.calls import Call
from spconv_gs.inference.lowering import updates_statistics
from spconv_gs.inference.steps import Convolution, Elementwise, Join, Step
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
    # A sum goes to the convolution rather than to its shortcut, which that may then take in too.
    for step in steps if trains else sorted(steps, key=lambda step: getattr(step, "map", None) is None):
        # In training, a sum or an activation has no kernel that could take more.
        if (
            isinstance(step, Elementwise)
            and step in order
            and (isinstance(step, Convolution) or step.terms or not trains)
        ):
            counts["convolutions"] += getattr(step, "map", None) is not None
            while len(readers[step.out]) == 1 and (following := readers[step.out][0]) in order:
                start, end = order.index(step), order.index(following)
                # It moves to the other's place, where all that this reads is ready.
                if any(_must_follow(between, step) for between in order[start + 1 : end]):
                    break
                if not (kind := _absorb(step, following, trains)):
                    break
                counts[kind] += 1
                step.out, order[end] = following.writes[0], step
                del order[start]
    return _spared_from_edits(order) if trains else order, counts


def _spared_from_edits(steps: list[Step]) -> list[Step]:
    """A fused step saves more operands than the model's own operations, so it gets copies of those edited later."""
    edited, order = set[Value](), list[Step]()
    for step in reversed(steps):
        order.append(step)
        if isinstance(step, Elementwise | Join):
            copies = {
                value: copy.copy(value) for value in step.reads if value in edited and not _saves_anyway(step, value)
            }
            order += [Call([new], Tensor.clone, (old,), {}, reason=None) for old, new in copies.items()]
            step.replace_reads(copies)
        edited.update(getattr(step, "mutates", ()))
    return order[::-1]


def _saves_anyway(step: Step, value: Value) -> bool:
    """As the model's own sparse layer does."""
    if not isinstance(step, Convolution) or step.map is None or value is not step.features:
        return False
    return value.requires_grad or step.weight.requires_grad


def _must_follow(later: Step, step: Step) -> bool:
    """A norm that runs twice must move its statistics in the model's order."""
    pairs = (step, later), (later, step)
    return bool(getattr(later, "mutates", None)) or any(
        value in reader.reads for writer, reader in pairs for value in updates_statistics(writer)
    )


def _absorb(step: Elementwise, following: Step, trains: bool) -> str | None:
    if isinstance(following, Call):
        return "copies" if following.name in ("clone", "detach") and not trains else None
    if type(following) is not Elementwise or step.activation is not None:
        return None
    if following.activation is not None:
        step.activation = following.activation
        return "activations"
    if step.residual is not None:
        return None
    if following.residual is not None:
        step.residual = following.residual if following.features is step.out else following.features
        return "residuals"
    if following.features is not step.out or (trains and any(term.eps is not None for term in step.terms)):
        return None
    step.terms = step.terms + following.terms
    return "norms"
