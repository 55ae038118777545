"""In training, work on coordinates alone goes ahead of the layers.

It often reads back, as `unique` and maps do. Behind the layers, the host would wait for those and lose its lead.
"""

from spconv_gs.inference.calls import Call, Check
from spconv_gs.inference.steps import Elementwise, Pool, Step
from spconv_gs.inference.training import MapsAhead, learned_values
from spconv_gs.inference.values import Value, Values


def coordinates_first(steps: list[Step], weights: Values) -> list[Step]:
    """An edit passes no step that has integers, as those may share its memory in some calls only."""
    first = next((at for at, step in enumerate(steps) if isinstance(step, Elementwise | Pool)), len(steps))
    early, late, learned = steps[:first], list[Step](), learned_values(steps, weights)
    written, has_integers = set[Value](), False
    for at, step in enumerate(steps[first:], first):
        edited = getattr(step, "mutates", [])
        if written.isdisjoint(step.reads) and _is_on_coordinates(step, learned) and not (edited and has_integers):
            early.append(step)
            continue
        # A check may be what keeps later steps from reading out of bounds.
        if step.checks or any(map(_is_integer, edited)):
            return early + late + steps[at:]
        late.append(step)
        written.update(step.writes)
        has_integers |= any(_is_integer(value) and value not in learned for value in (*step.reads, *step.writes))
    return early + late


def _is_on_coordinates(step: Step, learned: set[Value]) -> bool:
    if not isinstance(step, Call):
        return isinstance(step, Check) or (isinstance(step, MapsAhead) and learned.isdisjoint(step.reads))
    tensors = [value for value in (*step.reads, *step.writes, *step.mutates) if value.is_tensor]
    return step.reads_sizes or all(_is_integer(value) and value not in learned for value in tensors)


def _is_integer(value: Value) -> bool:
    return value.is_tensor and not (value.dtype.is_floating_point or value.dtype.is_complex)
