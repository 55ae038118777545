"""What a traced operation says of itself."""

from typing import Any

import torch
from torch import SymInt
from torch.fx import Node


def name_of(node: Node) -> str:
    """Without its overload, and without its namespace if that is torch's own."""
    if node.op != "call_function":
        return node.op
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return getattr(node.target, "__name__", str(node.target))
    return schema.name.removeprefix("aten::").replace("::", ".")


def arguments_of(node: Node) -> dict[str, Any]:
    """By name, with their defaults."""
    schema = getattr(node.target, "_schema", None)
    declared = [] if schema is None else schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_repeatable(node: Node) -> bool:
    """Whether it is one of torch's own operations, and a function of its arguments alone."""
    if name_of(node) == "dropout":
        return not arguments_of(node)["train"]
    own = getattr(node.target, "namespace", None) == "aten" or name_of(node) == "getitem"
    return own and not has_tag(node, torch.Tag.nondeterministic_seeded)


def value_of(node: Node) -> Any:
    """A fake tensor, a symbolic number, or a sequence of them."""
    return node.meta.get("val")


def expression_of(size: Any) -> Any:
    """An integer, or else something that can be compared without a guard."""
    if not isinstance(size, SymInt):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def sizes_of(node: Node) -> list[Any]:
    return list(map(expression_of, value_of(node).shape))


def module_of(node: Node) -> str:
    """The path of the module that ran it, within the traced one."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].removeprefix("module").lstrip(".") if paths else ""
