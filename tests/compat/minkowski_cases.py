"""Uses of every layer, written for whichever MinkowskiEngine they are given.

Run where the real one is installed, this file records its results in minkowski_recorded.json.
"""

import functools
import importlib
import itertools
import json
from pathlib import Path

import numpy as np
import torch
from minkowski_bench import Bench, digest
from torch import nn

RECORDED = Path(__file__).with_name("minkowski_recorded.json")
CASES = {}


def case(**choices):
    def add(function):
        for values in itertools.product(*choices.values()):
            name = " ".join(map(str, (function.__name__, *values)))
            CASES[name] = functools.partial(function, **dict(zip(choices, values, strict=True)))

    return add


# Size, stride and dilation.
WINDOWS = [(1, 1, 1), (1, 2, 1), (2, 1, 1), (2, 2, 1), (3, 1, 2), (3, 2, 1), (3, 3, 1), (4, 1, 1), (4, 2, 2)]
UNEVEN = ([3, 2, 1], [1, 2, 3], [2, 1, 1])


@case(window=[*WINDOWS, UNEVEN], expand=[False, True])
def convolution(b, window, expand):
    # The real one expands negative coordinates wrongly, unless the stride is a power of two.
    x = b.tensor(stride=2, low=3 if expand and window in (UNEVEN, (3, 3, 1)) else -4)
    return b.layer("Convolution", 3, 2, *window, True, expand_coordinates=expand, dimension=3)(x)


@case(axes=[1, 2, 4], window=[(1, 2), (3, 1), (2, 2), (3, 2)])
def other_axes(b, axes, window):
    x = b.layer("Convolution", 3, 2, *window, dimension=axes)(b.tensor(axes=axes))
    return x, b.layer("ConvolutionTranspose", 2, 2, *window, dimension=axes)(x)


@case(window=[*WINDOWS, UNEVEN])
def down_and_up(b, window):
    x = b.layer("Convolution", 3, 2, *window, dimension=3)(b.tensor())
    return [
        b.layer(name, 2, 2, *window, True, dimension=3)(x)
        for name in ("ConvolutionTranspose", "GenerativeConvolutionTranspose")
    ]


@case(window=[(3, 1, 1), (3, 2, 1), ([5, 1, 3], 2, [1, 1, 2])], expand=[False, True])
def cross(b, window, expand):
    options = {"expand_coordinates": expand, "dimension": 3}
    x = b.layer("Convolution", 3, 2, kernel_generator=b.cross(*window), **options)(b.tensor())
    return x, b.layer("ConvolutionTranspose", 2, 2, kernel_generator=b.cross(*window), **options)(x)


@case()
def cross_in_time(b):
    return b.layer("Convolution", 3, 2, kernel_generator=b.cross(3, axes=4), dimension=4)(b.tensor(axes=4))


@case(window=[(1, 1, 1), (3, 1, 2), (2, 2, 1), (3, 2, 1), UNEVEN])
def channelwise(b, window):
    return b.layer("ChannelwiseConvolution", 3, *window, True, dimension=3)(b.tensor())


@case()
def generated_voxels_are_used_again(b):
    first, second = (b.layer("ConvolutionTranspose", 3, 3, size, 2, dimension=3) for size in (2, 3))
    x = b.tensor(20, stride=4)
    return first(x), second(x), b.layer("Convolution", 3, 2, 3, 2, dimension=3)(second(x)) + b.layer("Linear", 3, 2)(x)


@case(name=["Convolution", "ConvolutionTranspose"], given=["tensor", "key", "coordinates"])
def onto(b, name, given):
    x, layer = b.tensor(stride=2), b.layer(name, 3, 2, 3, 2, dimension=3)
    target = b.tensor(stride=4 if name == "Convolution" else 1, coordinate_manager=x.coordinate_manager)
    y = layer(x, {"tensor": target, "key": target.coordinate_map_key, "coordinates": target.C}[given])
    return y, b.layer("Convolution", 2, 2, 3, dimension=3)(y)


@case(window=[(3, 1), (2, 2), (3, 2)])
def off_the_stride(b, window):
    x = b.tensor(120, tensor_stride=2)
    layers = [b.layer(name, 3, 2, *window, dimension=3) for name in ("Convolution", "GenerativeConvolutionTranspose")]
    return [layer(x) for layer in (*layers, b.layer("AvgPooling", *window, dimension=3))]


@case(name=["Sum", "Avg", "Max"], window=[(2, 2, 1), (3, 3, 1), (3, 1, 2), (3, 2, 1), (2, 2, 2), (4, 1, 1)])
def pool(b, name, window):
    x = b.layer(f"{name}Pooling", *window, dimension=3)(b.tensor())
    return x, b.layer("PoolingTranspose", *window, dimension=3)(x)


@case(name=["Avg", "Max"], window=[(101, 40), (100, 100)])
def large_pool(b, name, window):
    x = b.layer(f"{name}Pooling", *window, dimension=2)(b.tensor(axes=2, stride=29, tensor_stride=1))
    return x, b.layer("PoolingTranspose", *window, dimension=2)(x)


@case()
def other_pools(b):
    x = b.tensor(stride=2)
    target = b.tensor(coordinate_manager=x.coordinate_manager, stride=4)
    return (
        b.layer("SumPooling", 3, kernel_generator=b.cross(3), dimension=3)(x),
        b.layer("AvgPooling", 3, 2, dimension=3)(x, target),
        b.layer("PoolingTranspose", 2, 2, dimension=3)(x),
        b.layer("PoolingTranspose", 3, 2, expand_coordinates=True, dimension=3)(x),
    )


@case(name=["", "Sum", "Avg", "Max"], samples=[(0,), (0, 1, 2)])
def global_pool(b, name, samples):
    x = b.tensor(samples=samples)
    if (name, samples) == ("Max", (0,)):  # The real one's gradient is wrong.
        x.detach()
    pooled = b.layer(f"Global{name}Pooling")(x)
    kinds = ["", "Addition", "Multiplication", "Concatenation"]
    return pooled.F, pooled, *(b.layer(f"Broadcast{kind}")(x, pooled) for kind in kinds)


@case()
def global_pool_of_a_field(b):
    return b.layer("GlobalMaxPooling")(b.field())


@case(name=["BatchNorm", "InstanceNorm", "Linear", "Sinusoidal", "PReLU"])
def with_parameters(b, name):
    return b.layer(name, *[3, 4][: 1 + (name in ("Linear", "Sinusoidal"))])(b.tensor())


@case()
def activations(b):
    names = """ELU Hardshrink Hardsigmoid Hardtanh Hardswish LeakyReLU LogSigmoid ReLU ReLU6 RReLU SELU CELU GELU
    Sigmoid SiLU Softplus Softshrink Softsign Tanh Tanhshrink Dropout AlphaDropout"""
    layers = [b.layer(name).eval() for name in names.split()] + [b.layer("Threshold", 0.2, 3)]
    layers += [b.layer(name, dim=1) for name in ("Softmin", "Softmax", "LogSoftmax")]
    x, functional = b.tensor(10), b.me.MinkowskiFunctional
    others = functional.leaky_relu(x, 0.3), functional.normalize(x), functional.mse_loss(x, x.F.detach() * 2)
    return torch.cat([layer(x).F for layer in layers], 1), layers[0](b.field()), *others


@case(name=["BasicBlock", "Bottleneck"])
def block(b, name):
    kind = getattr(importlib.import_module(f"{b.me.__name__}.modules.resnet_block"), name)
    shortcut = b.me.MinkowskiConvolution(3, 2 * kind.expansion, 1, 2, dimension=3)
    return b.filled(kind(3, 2, 2, 2, shortcut, dimension=3))(b.tensor(200))


@case()
def arithmetic(b):
    x = b.tensor()
    y, z = b.layer("Tanh")(x), b.tensor(coordinate_manager=x.coordinate_manager)
    joined = b.me.cat(x, y), b.me.sum([x, y, x]), b.me.mean(x, y), b.me.var(x, y, x)
    stacked = b.filled(b.me.MinkowskiStackSum(b.me.MinkowskiLinear(3, 3), nn.Identity()))(x)
    return x + y, x * b.leaf(3), x + z, x - z, x * z, x / z, b.layer("Union")(x, z, y), *joined, stacked


@case()
def pruning(b):
    x = b.layer("Convolution", 3, 3, 2, 2, dimension=3)(b.tensor(200))
    kept = b.layer("Pruning")(x, x.F[:, 0] > 0)
    return kept, *(b.layer(name, 3, 2, 2, 2, dimension=3)(kept) for name in ("Convolution", "ConvolutionTranspose"))


@case(stride=[1, 2])
def interpolation(b, stride):
    x, points = b.tensor(200, stride=stride), b.points()
    features, (sources, targets), weights = b.layer("Interpolation", True, True)(x, points)
    by_hand = torch.zeros_like(features).index_add(0, targets.long(), x.F[sources.long()] * weights[:, None].detach())
    return features, by_hand, x.features_at_coordinates(points)


@case(mode=["RANDOM_SUBSAMPLE", "UNWEIGHTED_AVERAGE", "UNWEIGHTED_SUM"])
def quantization(b, mode):
    x = b.tensor(300, quantization_mode=b.me.SparseTensorQuantizationMode[mode])
    return x.F, x.C, x.unique_index, x.inverse_mapping, *([] if "SUM" in mode else [b.layer("Tanh")(x).slice(x)])


@case(mode=["RANDOM_SUBSAMPLE", "UNWEIGHTED_AVERAGE", "UNWEIGHTED_SUM", "MAX_POOL"], stride=[1, 2])
def field(b, mode, stride):
    points = b.field(quantization_mode=b.me.SparseTensorQuantizationMode[mode])
    # On a CPU the real one's maximum is never below zero.
    return b.layer("Sigmoid")(points).sparse(stride)


@case()
def slices(b):
    points = b.field()
    x = points.sparse()
    coarse = b.layer("Convolution", 3, 2, 2, 2, dimension=3)(x)
    splat = points.splat()
    return (
        x.slice(points),
        x.cat_slice(points),
        splat,
        splat.interpolate(points),
        coarse.interpolate(points),
    )


@case()
def dense(b):
    x, signed = b.tensor(stride=2, low=1), b.tensor(stride=2)
    corner, shape = torch.IntTensor([-10, -8, -8]), torch.Size([3, 1, 9, 9, 8])
    image = b.leaf(2, 3, 4, 5) * (b.values(2, 1, 4, 5) > 0)
    return (
        x.dense(),
        x.dense(contract_stride=False),
        signed.dense(shape, corner),
        b.layer("ToDenseTensor")(x),
        b.me.to_sparse(image),
        b.me.to_sparse(image.movedim(1, -1), "BXXC"),
        b.layer("ToSparseTensor")(image),
    )


@case()
def torch_sparse(b):
    tensor, *others = b.tensor(stride=2).sparse()
    return tensor.to_dense(), *others


@case()
def decomposed(b):
    x = b.tensor(samples=(2, 0, 1))
    samples = zip(*x.decomposed_coordinates_and_features, x.decomposition_permutations, strict=True)
    return [(coords[rows.argsort()], features[rows.argsort()], rows.sort()[0]) for coords, features, rows in samples]


@case(window=[(1, 1), (3, 1), (2, 2), (3, 2)], transposed=[False, True], pools=[False, True])
def kernel_map(b, window, transposed, pools):
    x = b.tensor()
    manager, (size, stride) = x.coordinate_manager, window
    keys = [x.coordinate_map_key, manager.stride(x.coordinate_map_key, stride)][:: -1 if transposed else 1]
    found = manager.kernel_map(*keys, stride, size, is_transpose=transposed, is_pool=pools)
    inputs, outputs = (manager.get_coordinates(key).tolist() for key in keys)
    return torch.tensor(sorted([k, *inputs[i], *outputs[o]] for k, rows in found.items() for i, o in rows.T.tolist()))


@case(library=["numpy", "torch"])
def sparse_quantize(b, library):
    points, labels = b.points(200)[:, 1:].cpu(), b.coords(200)[:, 1].cpu().contiguous() % 2
    given = [points, b.values(200, 2).cpu(), labels]
    points, features, labels = [each.numpy() for each in given] if library == "numpy" else given
    quantize, maps = b.me.utils.sparse_quantize, {"return_index": True, "return_inverse": True}
    results = [
        quantize(points, quantization_size=0.7),
        *quantize(points, features, quantization_size=[1, 2, 0.3], **maps),
        *quantize(points, features, labels, -7, quantization_size=2, **maps),
        *quantize(points, return_maps_only=True, **maps),
    ]
    return (
        results,
        [isinstance(each, np.ndarray) for each in results],
        [int("32" in str(each.dtype)) for each in results],
    )


@case()
def collation(b):
    samples = [(b.points(n)[:, 1:].cpu().numpy(), b.values(n, 2).cpu(), np.arange(n)) for n in (4, 7, 5)]
    utils, cells = b.me.utils, b.coords().cpu().numpy()
    hashes = [
        (each(cells) % np.uint64(2**31 - 1)).astype(np.int64) for each in (utils.fnv_hash_vec, utils.ravel_hash_vec)
    ]
    floats = utils.batched_coordinates([sample[0] for sample in samples], torch.float32)
    return utils.batch_sparse_collate(samples), utils.SparseCollation(12)(samples), floats, hashes


@case()
def sparse_products(b):
    targets, sources = (torch.from_numpy(b.random.permutation(40) % n).to(b.device) for n in (7, 9))
    me, features, size = b.me, b.leaf(9, 3), torch.Size([7, 9])
    return (
        me.MinkowskiSPMMFunction().apply(targets, sources, b.values(40), size, features),
        me.MinkowskiSPMMAverageFunction().apply(targets, sources, size, features),
        me.MinkowskiDirectMaxPoolingFunction().apply(sources, targets, features.exp(), 7),
    )


if __name__ == "__main__":
    import MinkowskiEngine

    lines = [f"{json.dumps(name)}: {json.dumps(digest(Bench(MinkowskiEngine).run(CASES[name])))}" for name in CASES]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
