"""The rules of docs/architecture.md: imports and calls go one way, and torch's private names stay in one module."""

import ast
import graphlib
import re
import sys

import pytest
import torch

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, cloud
from processes import ROOT

# From the top down. A part may use those on its own line and below.
LAYERS = [
    "__init__ __main__ migration stored_classes selfcheck prebuild segmentation benchmarks",
    "compat",
    "exporting",
    "inference",
    "models convert",
    "nn",
    "functional batching index_checks voxelization prefetch gemm",
    "tensor ancestry arithmetic grid matching reductions conversions indices pytree serialization",
    "custom_ops",
    "map_cache edits",
    "autograd",
    "planning",
    "backends",
    "compiling _torch",
    "kernel_maps",
    "io",
]
RANKS = {part: rank for rank, line in enumerate(LAYERS) for part in line.split()}


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def part_of(module):
    package, part, *_ = f"{module}.__init__".split(".")
    return part if package == "spconv_gs" else package


PATHS = [path for package in ("spconv_gs", "kernel_maps") for path in sorted((ROOT / package).rglob("*.py"))]
TREES = {name_of(path): ast.parse(path.read_text()) for path in PATHS if "standins" not in path.parts}


def imported_by(nodes):
    """Dotted names, down to the function or class."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def ours(nodes):
    found = {name if name in TREES else name.rpartition(".")[0] for name in imported_by(nodes)}
    return found & TREES.keys()


IMPORTS = [(module, other) for module, tree in TREES.items() for other in ours(ast.walk(tree))]


def test_imports_go_down():
    assert [pair for pair in IMPORTS if RANKS[part_of(pair[0])] > RANKS[part_of(pair[1])]] == []


@pytest.mark.parametrize(
    ("users", "forbidden"),
    [
        ("kernel_maps", "spconv_gs"),
        ("spconv_gs.backends.cutlass", "spconv_gs.backends.triton"),
        ("spconv_gs.backends.triton", "spconv_gs.backends.(cutlass|ascend)"),
        ("spconv_gs.backends.(gpu_maps|gpu_shared|jit|launcher)", "spconv_gs.backends.(triton|cutlass)"),
        ("spconv_gs.backends.launcher", "spconv_gs.backends"),
    ],
)
def test_peers_stay_apart(users, forbidden):
    assert any(re.match(users, module) for module, _ in IMPORTS)
    assert [pair for pair in IMPORTS if re.match(users, pair[0]) and re.match(forbidden, pair[1])] == []


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({module: ours(tree.body) for module, tree in TREES.items()}).prepare()


def is_private(name):
    return any(word.startswith("_") and not word.endswith("__") for word in name.split("."))


def torchs_private_names(tree):
    """Those reached from an import of torch, and the private attributes of its modules and tensors."""
    nodes = list(ast.walk(tree))
    yield from (name for name in imported_by(nodes) if name.startswith("torch.") and is_private(name))
    roots = {"torch"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            roots |= {alias.asname or alias.name for alias in node.names}
    of_objects = {*vars(torch.nn.Module()), "_base", "_metadata", "_version"}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            root = (text := ast.unparse(node)).partition(".")[0]
            if root in roots or (node.attr in of_objects and text != "self._version"):
                yield text


def test_torchs_private_names_are_in_one_module():
    found = {module: list(torchs_private_names(tree)) for module, tree in TREES.items()}
    assert {"torch._C", "torch._subclasses.FakeTensor", "module._modules"} < set(found.pop("spconv_gs._torch"))
    assert {module: names for module, names in found.items() if names} == {}


def calls_in(run):
    """Each function of ours that runs: its module, its name, and the module of ours that led to it."""
    calls, modules = [], {str(path): name_of(path) for path in PATHS}

    def record(frame, event, _):
        if event == "call" and (module := modules.get(frame.f_code.co_filename)):
            caller = frame.f_back
            while caller and caller.f_code.co_filename not in modules:
                caller = caller.f_back
            calls.append((module, frame.f_code.co_name, modules[caller.f_code.co_filename] if caller else module))

    sys.setprofile(record)
    try:
        run()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("api", ["native", "compat"])
def test_an_eager_convolution_goes_down_once(backend, api):
    features, coords = torch.randn(20, 24, device=DEVICE), cloud(20, (30,))
    if api == "native":
        layer, x = sg.nn.SubMConv1d(24, 8, 3).to(DEVICE), sg.SparseTensor(features, coords)
    else:
        layer, x = spconv.SubMConv1d(24, 8, 3).to(DEVICE), spconv.SparseConvTensor(features, coords, [30], 2)
    first, later = (calls_in(lambda: layer(x)) for _ in range(2))
    upward = {
        (part_of(caller), part_of(module))
        for module, _, caller in first + later
        if RANKS[part_of(caller)] > RANKS[part_of(module)]
    }
    # A map is built by the back end's own subclass of `Sites`.
    assert upward <= {("kernel_maps", "backends")}
    # On a CPU, indices that the user holds are compared as well, which a trace must not do.
    names = [name for module, name, caller in later if "spconv_gs.edits" not in (module, caller)]
    stages = ["is_compiling", "prepare", "convolve", "conv_forward"]
    assert [name for name in names if name in (*stages, "plan_for", "search")] == stages
