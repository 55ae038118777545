"""Sparse models among torch's other tools: sharding, profilers, files and training frameworks."""

import copy
import dataclasses
import functools
import io
import pickletools
import zipfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, assert_close, cloud, needs_gpu, sparse
from networks import scene

each_api = pytest.mark.parametrize("api", ["native", "compat"])


def network(api):
    if api == "native":
        down = sg.nn.FusedBlock(sg.nn.Conv2d(8, 8, 2, 2, bias=False), sg.nn.BatchNorm(8), sg.nn.ReLU())
        return nn.Sequential(sg.nn.SubMConv2d(4, 8, 3), down, sg.nn.InverseConv2d(8, 4, 2, 2)).to(DEVICE)
    layers = spconv.SparseConv2d(8, 8, 2, 2, indice_key="a"), spconv.SparseInverseConv2d(8, 4, 2, "a")
    return spconv.SparseSequential(spconv.SubMConv2d(4, 8, 3), *layers).to(DEVICE)


def convolutions(net):
    return [module for module in net.modules() if getattr(module, "in_channels", None)]


def train(net, x, steps=2):
    """The last outputs, which depend on the earlier gradients."""
    optimiser = torch.optim.SGD(net.parameters(), 0.5)
    for _ in range(steps):
        optimiser.zero_grad()
        y = net(x).features
        y.float().square().mean().backward()
        assert all(parameter.grad is not None for parameter in net.parameters())
        optimiser.step()
    return y


@pytest.fixture(scope="module")
def one_rank():
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@each_api
@pytest.mark.parametrize("case", ["model", "layers", "offloaded", "bf16"])
@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no public fully_shard")
def test_fully_shard(one_rank, api, case):
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    net, x, options = network(api), scene(api, 50), {"mesh": dist.init_device_mesh(DEVICE.type, (1,))}
    want = train(copy.deepcopy(net), x)
    if case == "offloaded":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=DEVICE.type == "cuda")
    if case == "bf16":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16)
        for buffer in net.buffers():  # Torch's batch norm needs them to match its parameters.
            buffer.data = buffer.bfloat16() if buffer.is_floating_point() else buffer
    for module in [*convolutions(net) * (case != "model"), net]:
        fully_shard(module, **options)
    assert_close(train(net, x), want, 0.05 if case == "bf16" else 1e-4)


@each_api
@pytest.mark.parametrize("case", ["flat", "original parameters", pytest.param("offloaded", marks=needs_gpu)])
@pytest.mark.filterwarnings("ignore:.*(NO_SHARD|FSDP)")
def test_fully_sharded_data_parallel(one_rank, api, case):
    from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    net, x = network(api), scene(api, 50)
    want = train(copy.deepcopy(net), x)
    sharded = FullyShardedDataParallel(
        net,
        auto_wrap_policy=ModuleWrapPolicy([sg.nn.BatchNorm, *map(type, convolutions(net))]),
        device_id=DEVICE,
        use_orig_params=case == "original parameters",
        cpu_offload=CPUOffload(case == "offloaded"),
    )
    assert_close(train(sharded, x), want, 1e-4)


def test_ddp_finds_the_parameters_that_were_used(one_rank):
    net, x = network("native"), scene("native", 50)
    want = train(copy.deepcopy(net), x)
    assert_close(train(nn.parallel.DistributedDataParallel(net, find_unused_parameters=True), x), want, 1e-4)


@pytest.mark.parametrize("freed", ["0.weight", "0.bias", "1.0.weight", "1.1.bn.weight", "features"])
def test_freed_memory_never_reaches_a_kernel(backend, freed):
    if "bn" in freed and not sg.backends.choose(DEVICE, torch.float32).has_static_maps:
        pytest.skip("torch's own kernel takes it")
    net, x = network("native"), scene("native", 9)
    tensor = x.features if freed == "features" else net.get_parameter(freed)
    # As a view of a flat buffer, its address is not zero once that is freed.
    tensor.data = torch.cat([tensor.detach().flatten()] * 2)[tensor.numel() :].view_as(tensor)
    loss = net(x.with_features(x.features.requires_grad_())).features.sum()
    tensor.untyped_storage().resize_(0)
    for run in [lambda: net(x), loss.backward][: 1 if "bias" in freed else 2]:
        with pytest.raises(RuntimeError, match="has no memory: it was freed"):
            run()


def test_activations_may_be_offloaded(backend):
    net, x = network("native"), scene("native", 9)
    want = train(copy.deepcopy(net), x)
    with torch.autograd.graph.save_on_cpu():
        assert_close(train(net, x), want, 1e-5)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch has none")
def test_selective_checkpointing():
    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    net, x = network("native"), scene("native", 50)
    keeping = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.native_batch_norm.default])
    results = net(x), checkpoint(net, x, use_reentrant=False, context_fn=keeping)
    assert_close(*(torch.autograd.grad(y.features.square().sum(), net[0].weight)[0] for y in results), 1e-5)


@each_api
def test_replacing_the_features_as_a_field_keeps_the_rest(api):
    net = network(api).eval()
    x = net[1](net[0](scene(api, 50)))
    y = dataclasses.replace(x, features=x.features.double())
    assert y._native()._grid is x._native()._grid and (x.dtype, y.dtype) == (torch.float32, torch.float64)
    moved = y.detach().half().cpu().to(DEVICE, non_blocking=True).float()
    assert_close(net[2](moved).features, net[2](x).features, 1e-3)


@pytest.mark.parametrize(("groups", "flops"), [(1, 256), (2, 128)])
def test_flops_are_those_of_the_pairs(backend, groups, flops):
    x, layer = sparse(cloud(2, (2, 1, 1), batch=1), 4), sg.nn.SubMConv3d(4, 8, 3, groups=groups, bias=False)
    block = sg.nn.FusedBlock(layer, sg.nn.BatchNorm(8)).to(DEVICE)
    with FlopCounterMode(display=False) as counter:
        y = block(x)
        assert sum(counter.get_flop_counts()["FusedBlock.0"].values()) == counter.get_total_flops() == flops
        y.features.square().sum().backward()
        assert counter.get_total_flops() == 3 * flops
    with FlopCounterMode(display=False) as counter:
        sg.gs_gemm(x.features, x.features.T, gather=[1])
    assert counter.get_total_flops() == 2 * 2 * 4


def test_the_profiler_names_layers():
    net = nn.Sequential(network("native"), sg.nn.MaxPool2d(2), sg.nn.Unpool2d(2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(net, scene("native", 50), 1)
    names = {event.name.removeprefix("spconv_gs::") for event in profile.events()}
    layers = {"SubMConv2d", "Conv2d", "InverseConv2d", "MaxPool2d", "Unpool2d"}
    assert names >= layers | {"InverseConv2d_input_gradient", "SubMConv2d_weight_gradient", "index_voxels"}


@each_api
@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_load_as_weights(api, zipped):
    net, file = network(api).eval(), io.BytesIO()
    x = net[1](net[0](scene(api, 50))).detach()
    if api == "compat":
        x.force_algo, x.label = spconv.ConvAlgo.Native, "scan"
    torch.save(x, file, _use_new_zipfile_serialization=zipped)
    # Later releases open torch's oldest format only without that restriction.
    y = torch.load(io.BytesIO(file.getvalue()), weights_only=zipped or torch.__version__ < "2.15")
    assert torch.equal(net[2](y).features, net[2](x).features)
    assert api == "native" or (y.force_algo, y.label) == (spconv.ConvAlgo.Native, "scan")
    if zipped:
        steps = pickletools.genops(zipfile.ZipFile(file).read("archive/data.pkl"))
        names = {name for step, name, _ in steps if step.name == "GLOBAL" and not name.startswith(("torch", "coll"))}
        assert names == {"spconv_gs.serialization rebuild"}


def test_format_1_is_read_as_it_was_written():
    rebuild, fine, coarse = sg.serialization.rebuild, torch.tensor([[0, 5], [0, 0]]), torch.tensor([[0, 2], [0, 0]])
    parent, window, features = rebuild(1, "grid", fine, (8,), 1, []), [1, 0, 2, 2, 0, 1, 0], torch.ones(2, 1)
    native = rebuild(1, "SparseTensor", features, rebuild(1, "grid", coarse, (4,), 1, [(parent, window)]))
    parts = [4], 1, {"a": (parent, window)}, {"force_algo": 1, "benchmark": True}, {"label": "scan"}
    compat = rebuild(1, "SparseConvTensor", features, coarse, *parts)
    assert sg.nn.Unpool1d(2)(native).coords.equal(fine) and compat.benchmark and compat.label == "scan"
    assert spconv.SparseInverseConv1d(1, 1, 2, "a")(compat).indices.tolist() == fine.tolist()


def test_later_formats_and_bad_windows_are_refused():
    with pytest.raises(ValueError, match="in format 2, and this spconv_gs reads format 1"):
        sg.serialization.rebuild(2, "grid")
    x = sparse(cloud(5, (9,)), 1)
    with pytest.raises(ValueError, match="stride must lie between 1"):
        sg.serialization.rebuild(1, "grid", x.coords, None, None, [(x._grid, [1, 0, 2, 0, 0, 1, 0])])


@each_api
@pytest.mark.parametrize("case", ["bf16", "offloaded"])
def test_accelerate(api, case):
    accelerate = pytest.importorskip("accelerate")
    net, x = network(api).eval(), scene(api, 50)
    want = net(x).features
    if case == "offloaded":
        net = accelerate.cpu_offload(net, DEVICE)
    else:
        net = accelerate.Accelerator(mixed_precision="bf16").prepare(net)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    y = net(x.cpu() if case == "offloaded" else x)
    assert y.dtype == torch.float32
    assert_close(y.features, want, 0.03 if case == "bf16" else 1e-5)


@each_api
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.filterwarnings("ignore")
def test_lightning(api, precision):
    lightning = pytest.importorskip("lightning")
    x, seen = scene(api, 50).cpu(), []
    x = sg.SparseTensor(x.features, x.coords) if api == "native" else x

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.example_input_array = network(api), x.bfloat16() if precision == "bf16-true" else x

        def forward(self, x):
            return self.net(x)

        def training_step(self, x):
            seen.append(self(x).features)
            return seen[-1].square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    module = Module()
    want = train(copy.deepcopy(module.net), x.to(DEVICE))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(accelerator=DEVICE.type, precision=precision, devices=1, max_epochs=1, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader([x, x], None))
    assert seen[-1].dtype == (torch.bfloat16 if precision == "bf16-true" else torch.float32)
    assert_close(seen[-1], want, 0.05 if precision == "bf16-true" else 1e-4)
