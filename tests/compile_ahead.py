"""Compiles recorded launches for a GPU that need not be there. Run it outside the interpreter."""

import importlib
import json
import sys
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_TYPES = {
    torch.int16: "i16",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Launch(NamedTuple):
    module: str
    name: str
    pointers: tuple
    constants: tuple
    options: tuple

    @classmethod
    def of(cls, launcher, pointers):
        types = tuple(None if pointer is None else "*" + _TYPES[pointer.dtype] for pointer in pointers)
        source = launcher.function.fn
        settings = (tuple(launcher.constants.items()), tuple(launcher.options.items()))
        return cls(source.__module__, source.__name__, types, *settings)


def build(launch, capability):
    function = getattr(importlib.import_module(launch.module), launch.name)
    constants = {name: tuple(value) if isinstance(value, list) else value for name, value in launch.constants}
    signature = {parameter.name: parameter.annotation_type or "constexpr" for parameter in function.params}
    attributes = {}
    for index, (name, kind) in enumerate(zip(function.arg_names, launch.pointers, strict=False)):
        if kind is None:
            constants[name] = None
        else:
            signature[name], attributes[index,] = kind, [["tt.divisibility", 16]]
    source = ASTSource(function, signature, constants, attributes)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=dict(launch.options))


if __name__ == "__main__":
    for fields in json.load(sys.stdin):
        compiled = build(Launch(*fields), int(sys.argv[1]))
        ptx = compiled.asm["ptx"]
        facts = {"shared": compiled.metadata.shared, "async": "cp.async" in ptx, "mma": "mma" in ptx}
        print(json.dumps({"name": fields[1], **facts}))
