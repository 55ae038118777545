"""The MinkowskiEngine drop-in against dense convolution, and against what the real one gave."""

import json

import numpy as np
import pytest
import torch
from minkowski_bench import Bench, digest
from minkowski_cases import CASES, RECORDED
from torch.nn import functional

import spconv_gs.compat.minkowski as ME
from helpers import DEVICE, TOLERANCE, assert_close, cloud, skip_if_slow_on_a_cpu

Mode = ME.SparseTensorQuantizationMode
RESULTS = json.loads(RECORDED.read_text())


def tensor(coords, channels=3, dtype=torch.float32, **options):
    coords = torch.as_tensor(coords, dtype=torch.int32, device=DEVICE)
    features = torch.randn(len(coords), channels, dtype=dtype, device=DEVICE, requires_grad=True)
    return ME.SparseTensor(features, coords, **options)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_the_real_ones(name):
    (sizes, number), (right_sizes, right) = digest(Bench(ME, DEVICE).run(CASES[name])), RESULTS[name]
    # On a GPU, torch's hardsigmoid and hardswish take their 1/6 from fp32.
    bound = 1e-9 if name == "activations" and DEVICE.type == "cuda" else 1e-10
    assert sizes == right_sizes and number == pytest.approx(right, rel=bound, abs=1e-9)


@pytest.mark.parametrize(("size", "stride"), [((3, 5), 1), ((2, 2), 2), ((3, 4), 2)])
def test_down_and_up_as_dense_convolutions(backend, size, stride):
    skip_if_slow_on_a_cpu(backend == "triton")
    x, padding = tensor(cloud(40, (8, 8))), [k // 2 * (k % 2) for k in size]
    down = ME.MinkowskiConvolution(3, 4, size, stride, bias=True, dimension=2).to(DEVICE)
    up = ME.MinkowskiConvolutionTranspose(4, 2, size, stride, dimension=2).to(DEVICE)
    y, leaves = up(coarse := down(x)), [x.F, down.kernel, down.bias, up.kernel]
    assert y.coordinate_map_key == x.coordinate_map_key and coarse.tensor_stride == [stride] * 2

    features, first, bias, second = exact = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    # The first axis is the fastest among a kernel's offsets.
    first, second = (kernel.unflatten(0, size[::-1]).permute(3, 2, 1, 0) for kernel in (first, second))
    sites = x.C.cpu().long().unbind(1)
    image = features.new_zeros(2, 16, 16, 3).index_put(sites, features).movedim(-1, 1)
    image = functional.conv2d(image, first, bias[0], stride, padding)
    occupied = torch.zeros_like(image[:, 0]).index_put(
        (sites[0], sites[1] // stride, sites[2] // stride), bias.new_ones(())
    )
    assert len(coarse) == occupied.sum()
    want = functional.conv_transpose2d(image * occupied[:, None], second.transpose(0, 1), None, stride, padding)
    want, upstream = want.movedim(1, -1)[sites], torch.randn_like(y.F)
    got = y.F, *torch.autograd.grad(y.F, leaves, upstream)
    for mine, right in zip(got, (want, *torch.autograd.grad(want, exact, upstream.cpu().double())), strict=True):
        assert_close(mine, right, 2 * TOLERANCE[torch.float32])


def test_maxima_may_be_negative_and_pass_their_gradients():
    points = torch.tensor([[0, 0.2], [0, 0.7], [0, 1.5]], device=DEVICE)
    features = torch.tensor([[-3.0, -1], [-2, -4], [-5, 0]], device=DEVICE, requires_grad=True)
    x = ME.TensorField(features, points, quantization_mode=Mode.MAX_POOL).sparse()
    assert x.F.tolist() == [[-2, -1], [-5, 0]]
    (pooled := ME.MinkowskiGlobalMaxPooling()(x)).F.sum().backward()
    assert pooled.F.tolist() == [[-2, 0]] and features.grad.tolist() == [[0, 0], [1, 0], [0, 1]]


def test_a_coarser_tensor_slices_to_the_cell_of_each_point():
    points = cloud(50, shift=-3) + torch.tensor([0, 0.5, 0.5, 0.5], device=DEVICE)
    field = ME.TensorField(torch.randn(50, 2, device=DEVICE), points)
    coarse = ME.MinkowskiAvgPooling(2, 2, dimension=3)(field.sparse())
    cells = ME.SparseTensor(coarse.C.float(), None, 1, coarse.coordinate_map_key, coarse.coordinate_manager)
    assert torch.equal(cells.slice(field).F[:, 1:], points[:, 1:] // 2 * 2)
    assert_close(field.sparse(coordinate_map_key=coarse.coordinate_map_key).F, coarse.F, 1e-6)
    with pytest.raises(ValueError, match="some points of the field lie in no voxel"):
        ME.MinkowskiPruning()(coarse, coarse.C[:, 0] == 0).slice(field)


def test_negative_coordinates_expand_by_any_stride():
    layer = ME.MinkowskiConvolution(3, 1, 3, 3, expand_coordinates=True, dimension=1).to(DEVICE)
    assert layer(tensor([[0, -7], [0, -2], [0, 4]])).C[:, 1].tolist() == [-6, -3, 3]


def test_samples_may_be_skipped_or_pruned_away():
    x = tensor([[3, 0], [1, 0], [3, 1]])
    pooled = ME.MinkowskiGlobalSumPooling()(x)
    assert pooled.C.tolist() == [[1, 0], [3, 0]] and list(map(len, x.decomposed_features)) == [0, 1, 0, 2]
    assert_close(ME.MinkowskiBroadcast()(x, pooled).F, torch.stack([x.F[0] + x.F[2], x.F[1], x.F[0] + x.F[2]]), 1e-6)
    kept = ME.MinkowskiPruning()(x, x.C[:, 0] == 1)
    assert torch.equal(ME.MinkowskiGlobalSumPooling()(kept).F, torch.stack([x.F[1], x.F[1] * 0]))
    with pytest.raises(ValueError, match="clear_global_coordinate_manager"):
        ME.MinkowskiGlobalSumPooling()(tensor([[2, 0]], coordinate_manager=x.coordinate_manager))


def test_an_empty_tensor_passes_through_every_kind_of_layer():
    x = tensor(cloud(20))
    y = ME.MinkowskiPruning()(x, x.C[:, 0] < 0)
    for layer in (
        ME.MinkowskiConvolution(3, 3, 3, 2, dimension=3),
        ME.MinkowskiMaxPooling(2, 2, dimension=3),
        ME.MinkowskiInstanceNorm(3),
        ME.MinkowskiGenerativeConvolutionTranspose(3, 3, 4, 4, dimension=3),
    ):
        y = layer.to(DEVICE)(y)
    assert y.shape == (0, 3) and torch.equal((x + y).F, x.F) and not y.features_at_coordinates(x.C.float()).any()
    assert y.dense(torch.Size([2, 3, 4, 4, 4]))[0].shape == (2, 3, 4, 4, 4)


def test_a_shared_manager_lets_tensors_meet():
    with pytest.raises(ValueError, match="one coordinate manager"):
        tensor([[0, 1]]) + tensor([[0, 2]])
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        assert (tensor([[0, 1]]) + tensor([[0, 2]])).C.tolist() == [[0, 1], [0, 2]]
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER)
        ME.clear_global_coordinate_manager()


def test_a_tensor_owns_what_it_was_made_from():
    features, coords = -torch.ones(2, 1, device=DEVICE), torch.tensor([[0, 0], [0, 1]], device=DEVICE).int()
    x = ME.MinkowskiReLU(inplace=True)(ME.SparseTensor(features, coords))
    coords += 5
    x.C[1, 1] = 9
    assert features.tolist() == [[-1], [-1]] and ME.MinkowskiReLU()(x).C.tolist() == [[0, 0], [0, 1]]


def test_a_window_may_be_changed_later():
    x, layer = tensor(cloud(60)), ME.MinkowskiConvolution(3, 2, 3, dimension=3).to(DEVICE)
    layer(x)
    layer.kernel_generator.kernel_stride, layer.kernel_generator.kernel_dilation[1] = [2, 2, 2], 2
    other = ME.MinkowskiConvolution(3, 2, 3, 2, (1, 2, 1), dimension=3).to(DEVICE)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x).F, other(x).F)


def test_parameters_and_gradients_are_contiguous():
    layers = torch.nn.Sequential(
        ME.MinkowskiConvolution(3, 2, (3, 1, 2), dimension=3), ME.MinkowskiChannelwiseConvolution(2, 3, dimension=3)
    ).to(DEVICE)
    layers(tensor(cloud(60))).F.sum().backward()
    assert [(each.stride(), each.grad.stride()) for each in layers.parameters()] == [((6, 2, 1),) * 2, ((2, 1),) * 2]


def test_one_seed_gives_minkowski_engines_values():
    kernel = ME.MinkowskiConvolution(4, 6, 3, dimension=2).kernel
    torch.manual_seed(0)
    assert torch.equal(kernel, torch.empty(9, 4, 6).uniform_(-1 / 6, 1 / 6))
    state = torch.get_rng_state()
    ME.utils.kaiming_normal_(kernel, mode="fan_out", nonlinearity="relu")
    torch.set_rng_state(state)
    assert_close(kernel, torch.randn(9, 4, 6) * (2 / 54) ** 0.5, 1e-6)


def test_collation_takes_flipped_and_unsigned_arrays():
    flipped = np.arange(6, dtype=np.uint16).reshape(3, 2)[::-1]
    coords, features = ME.utils.sparse_collate([flipped], [flipped / 2])
    assert coords.tolist() == [[0, 4, 5], [0, 2, 3], [0, 0, 1]] and torch.equal(features * 2, coords[:, 1:].double())


def test_a_stride_may_exceed_every_window():
    x = tensor([[0, -1, 5, 70], [0, -64, 63, 127], [1, 0, 0, 0]])
    coarse = x.coordinate_manager.stride(x.coordinate_map_key, 64)
    assert x.coordinate_manager.get_coordinates(coarse).tolist() == [[0, -64, 0, 64], [1, 0, 0, 0]]
    assert x.coordinate_manager.stride_map(x.coordinate_map_key, coarse)[1].tolist() == [0, 0, 1]


def test_quantizing_takes_coordinates_too_far_apart_for_keys():
    far = np.array([[-2e9] * 3, [2e9] * 3, [-2e9] * 3])
    assert ME.utils.sparse_quantize(far, return_maps_only=True, return_inverse=True)[1].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: ME.MinkowskiConvolution(3, 2, 3), "dimension is the number of axes"),
        (lambda x: ME.MinkowskiConvolution(3, 2, dimension=3), "kernel_size must lie between 1"),
        (lambda x: ME.MinkowskiConvolution(3, 2, 3, dimension=3)(x.F), "takes a SparseTensor, got Tensor"),
        (lambda x: ME.MinkowskiConvolution(4, 2, 3, dimension=3).to(DEVICE)(x), "takes 4 channels"),
        (lambda x: ME.MinkowskiMaxPooling(2, 2, dimension=2)(x), "has dimension 2, and its input 3"),
        (lambda x: ME.MinkowskiPoolingTranspose(2, 2, dimension=3)(x), "must divide the tensor stride"),
        (lambda x: ME.KernelGenerator(2, region_type=ME.RegionType.HYPER_CROSS, dimension=3), "odd kernel_size"),
        (lambda x: ME.KernelGenerator(3, region_type=ME.RegionType.CUSTOM, dimension=3), "no CUSTOM region"),
        (lambda x: ME.cat(x, ME.MinkowskiAvgPooling(2, 2, dimension=3)(x)), "the same coordinate_map_key"),
        (lambda x: ME.SparseTensor(x.F), "give either coordinates"),
        (lambda x: ME.SparseTensor(x.F, x.C[1:]), "20 rows but coordinates have 19"),
        (lambda x: ME.SparseTensor(x.F, x.C.long() << 40), "fit in int32"),
        (lambda x: ME.SparseTensor(x.F, x.C * 0, quantization_mode=Mode.NO_QUANTIZATION), "coordinates repeat"),
        (lambda x: ME.SparseTensor(x.F, None, 1, x.coordinate_map_key, ME.CoordinateManager(3)), "another manager"),
        (lambda x: ME.TensorField(x.F, x.C / 0).sparse(), "must be finite"),
        (lambda x: ME.MinkowskiConvolution(1, 1, 21, dimension=3), "9261 offsets; the limit is 8192"),
        (lambda x: x.dense(), "give dense\\(\\) a min_coordinate"),
        (lambda x: x.dense(torch.Size([2, 3, 2, 2, 2]), torch.IntTensor([-3] * 3)), "outside shape"),
        (lambda x: x.coords_man, "0.4's name for coordinate_manager"),
        (lambda x: ME.MinkowskiConvolutionFunction, "not provide .* Use the layer MinkowskiConvolution"),
        (lambda x: ME.utils.sparse_quantise, "nearest is MinkowskiEngine.utils.sparse_quantize"),
        (lambda x: ME.MinkowskiRelu, "nearest is MinkowskiEngine.MinkowskiReLU$"),
    ],
)
def test_a_fault_is_named(fault, message):
    with pytest.raises((ValueError, TypeError, AttributeError, NotImplementedError), match=message):
        fault(tensor(cloud(20, shift=-3)))
