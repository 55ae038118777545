"""What only a GPU shows: streams, graphs, read-backs, memory and 64-bit addresses."""

import gc
import warnings

import pytest
import torch
from filelock import FileLock

import spconv_gs as sg
from helpers import DEVICE, TOLERANCE, assert_close, check_layer, cloud, make_layer, needs_gpu, sparse
from oracle import cube

pytestmark = needs_gpu


def u_net():
    kinds = [("SubMConv", cube(3)), ("Conv", cube(2, 2)), ("SubMConv", cube(3)), ("InverseConv", cube(2, 2))]
    return torch.nn.Sequential(*(make_layer(kind, 16, 16, window, torch.float16) for kind, window in kinds))


def step(net, x):
    y = net(x).features
    return y.detach(), *torch.autograd.grad(y, [x.features, *net.parameters()], y.detach())


@pytest.mark.parametrize("channels", [(32, 32), (64, 64), (192, 128), (256, 256), (1024, 1024)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_tuned_tiles(channels, dtype):
    check_layer("SubMConv", cloud(700, (24, 24)), cube(3, ndim=2), channels, dtype)


def test_work_runs_on_the_current_stream(engine):
    net, x = u_net(), sparse(cloud(5000, (30, 30, 30)), 16, torch.float16)
    want = step(net, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        fresh = sg.SparseTensor(torch.zeros_like(x.features).requires_grad_(), x.coords)
        net(fresh)
        torch.cuda._sleep(200_000_000)
        fresh.features.data.copy_(x.features)
        got = net(fresh).features
    torch.cuda.synchronize()
    assert torch.equal(got, want[0])


def test_a_map_built_on_one_stream_is_awaited_on_another():
    layer, x = (
        make_layer("SubMConv", 16, 16, cube(3), torch.float16),
        sparse(cloud(5000, (30, 30, 30)), 16, torch.float16),
    )
    want = layer(x).features
    fresh = sg.SparseTensor(x.features.flip(0), x.coords.flip(0))
    sg.nn.GlobalSumPool()(fresh)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        layer(fresh)
    with torch.cuda.stream(torch.cuda.Stream()):
        got = layer(fresh).features
    torch.cuda.synchronize()
    assert torch.equal(got.flip(0), want)


@pytest.mark.parametrize(("earlier_clouds", "read_backs"), [(1, 2), (2, 1)])
def test_each_new_grid_is_read_back_once_and_a_predicted_one_never(earlier_clouds, read_backs):
    net, x = u_net(), sparse(cloud(5000, (30, 30, 30)), 16, torch.float16)
    for _ in range(earlier_clouds):
        step(net, sg.SparseTensor(x.features, x.coords))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step(net, sg.SparseTensor(x.features, x.coords, shape=30))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == read_backs


def test_memory_stays_flat_without_the_collector():
    net, coords, held = u_net(), cloud(3000, (30, 30, 30)), []
    gc.collect()
    gc.disable()
    try:
        for rows in range(3000, 1000, -1):
            step(net, sparse(coords[:rows], 16, torch.float16))
            held.append(torch.cuda.memory_allocated())
    finally:
        gc.enable()
    # Autograd's own thread may still hold a step's last gradient when the step returns.
    assert min(held[-50:]) == min(held[1:50]) and max(held) - min(held) < 2**20


@pytest.fixture
def most_of_the_memory(tmp_path_factory):
    """Workers share the GPU, so they take turns at this, and give the memory back."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu_memory.lock"):
        torch.cuda.empty_cache()
        yield
        gc.collect()
        torch.cuda.empty_cache()


@pytest.mark.parametrize("groups", [1, 128])
def test_features_beyond_2_to_the_31_elements(engine, groups, most_of_the_memory):
    if engine.startswith("reference") or (groups > 1 and engine != "triton:fused"):
        pytest.skip("it would repeat another case")
    if torch.cuda.get_device_properties(DEVICE).total_memory < 60 * 2**30:
        pytest.skip("needs 60 GB of GPU memory")
    rows, tail = 2**24 + 500, 400
    coords = torch.nn.functional.pad(torch.arange(rows, device=DEVICE, dtype=torch.int32)[:, None], (1, 0))
    coords[-tail:, 1] += 9  # The tail, all past 2^31, has no neighbour in the rest.
    layer = make_layer("SubMConv", 128, 128, cube(3, ndim=1), torch.float16, bias=False, groups=groups)
    features = torch.randn(rows, 128, device=DEVICE, dtype=torch.float16)
    upstream = torch.zeros_like(features)
    upstream[-tail:].normal_()

    def run(start, *backend):
        leaf = features[start:].requires_grad_()
        with sg.use_backend(*backend):
            y = layer(sg.SparseTensor(leaf, coords[start:])).features
        gradients = torch.autograd.grad(y, [leaf, layer.weight], upstream[start:])
        return y[-tail:].cpu(), gradients[0][-tail:].cpu(), gradients[1]

    for got, want in zip(run(0, *engine.split(":")), run(-tail, "reference"), strict=True):
        assert_close(got, want, TOLERANCE[torch.float16])


def test_shown_coordinates_can_be_recorded_on_another_stream():
    x, busy = sparse(cloud(5000, (30, 30, 30)), 4), torch.cuda.Stream()
    coords = x.coords
    want, size = coords.sum(), coords.shape
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(500_000_000)
        got = coords.sum()
    coords.record_stream(busy)
    del x, coords
    successors = [torch.zeros(size, dtype=torch.int32, device=DEVICE) for _ in range(50)]
    torch.cuda.synchronize()
    assert got == want and successors
