"""The segmentation example on large clouds, on several ranks, and after being killed. It needs no file library."""

import re
import socket
import time

import numpy as np
import pytest
import torch

pytest.importorskip("tqdm", reason="segmentation needs tqdm")

import spconv_gs as sg
from helpers import DEVICE, needs_gpu
from processes import ROOT, finish, started
from spconv_gs.segmentation import checkpoint, cli, crops, files, prediction
from spconv_gs.segmentation.blocks import COLUMN, Columns
from spconv_gs.segmentation.classes import SCHEMES
from spconv_gs.segmentation.features import describe
from spconv_gs.segmentation.network import REACH, Segmenter
from spconv_gs.segmentation.survey import Surveyed
from spconv_gs.segmentation.units import Units

SCRIPT = ROOT / "examples/segmentation.py"


def hills(points, width, depth):
    """Ground and things above it, around the origin so that blocks straddle zero."""
    rng = np.random.default_rng(0)
    xy = rng.uniform(-0.4, 0.6, (points, 2)) * (width, depth)
    above = rng.random(points) < 0.3
    z = np.sin(xy / 9).sum(1) + above * rng.uniform(1, 4, points)
    return sg.io.PointCloud(np.c_[xy, z], {"intensity": rng.integers(900, size=points), "label": 2 + 3 * above})


def far_sighted():
    """An untrained network, scaled so that distant voxels and every class matter."""
    model = Segmenter(SCHEMES["asprs"], 0.5)
    for parameter in model.parameters():
        parameter.data *= 4 if parameter.ndim > 1 else 1
    return model.to(DEVICE).eval()


@torch.no_grad()
def test_blocks_give_the_labels_of_a_whole_cloud(monkeypatch):
    model, cloud = far_sighted(), files.Cloud.of(hills(40_000, 200, 110))
    cloud.xyz[::1000] = np.nan
    cloud.xyz[1::100, 2] -= 5
    xyz, described, finite = describe(cloud, 0.5)
    assert all(map(torch.equal, describe(cloud, 0.5, 3000), (xyz, described)))
    xyz, described = xyz.to(DEVICE), described.to(DEVICE)
    model.head[-1].bias -= model(xyz, described).mean(0)
    whole, sizes = model(xyz, described).argmax(1).cpu().numpy(), []
    assert np.bincount(whole).min() > 4000
    model.stem.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0].features)))
    labels, _ = prediction.predict(model, cloud, 15_000)
    assert (labels[~finite] == -1).all() and (labels[finite] == whole).mean() >= 0.9999
    assert len(sizes) > 3 and max(sizes) <= 15_000
    monkeypatch.setattr(prediction, "REACH", 1)
    assert (prediction.predict(model, cloud, 15_000)[0][finite] == whole).mean() < 0.999


def test_the_halo_holds_all_that_the_network_sees():
    model = far_sighted().cpu().double()
    places = torch.arange(-5 * COLUMN, 6 * COLUMN)
    features = torch.randn(len(places), 8, dtype=torch.float64, requires_grad=True)
    context = model.context(sg.SparseTensor(features, torch.nn.functional.pad(places[:, None], (1, 2))))
    context[(places >= 0) & (places < COLUMN)].sum().backward()
    seen = places[features.grad.any(1)] // COLUMN
    assert (seen.min(), seen.max()) == (-REACH, REACH)


def test_work_grows_in_proportion_and_empty_space_is_free():
    shares = []
    for side in (1000, 3000):
        voxels = np.r_[np.random.default_rng(0).integers(side, size=(side**2 // 20, 2)), [[10**9, -(10**9)]]]
        columns = Columns(voxels)
        blocks = [(columns.rows(core), columns.rows(halo)) for core, halo in columns.split(REACH, 10_000)]
        assert np.array_equal(np.sort(np.concatenate([core for core, _ in blocks])), np.arange(len(voxels)))
        sizes = [len(core) + len(halo) for core, halo in blocks]
        assert max(sizes) <= 10_000
        shares.append(sum(sizes) / len(voxels))
    assert max(shares) < 2.3
    with pytest.raises(ValueError, match="remove stray points"):
        Columns.of_points(np.array([[0, 0, 0], [3e38, 0, 0]]), 0.5)


def test_a_large_tile_is_read_once_and_cropped(tmp_path, monkeypatch):
    sg.io.write_points(tmp_path / "a.npz", hills(50_000, 200, 200))
    model, reads, read = Segmenter(SCHEMES["asprs"], 0.5), [], files.read
    monkeypatch.setattr(files, "read", lambda path, **options: reads.append(path) or read(path, **options))
    sources = [Surveyed(tmp_path / "a.npz", 50_000, {2: 50_000}, {}, Units(), "")]
    # Few enough steps that the crops are kept, and then so many that the tile is.
    few, many = (list(crops.batches(model, sources, files.Reader(), range(steps), 2000, 0)) for steps in (3, 30))
    assert len(reads) == 2 and all(torch.equal(a.xyz, b.xyz) for a, b in zip(few[2], many[2], strict=True))
    assert all(len(crop.xyz) == 500 and np.ptp(crop.xyz[:, 0].numpy()) < 50 for batch in many for crop in batch)
    assert not torch.equal(
        next(crops.batches(model, sources, files.Reader(), range(1), 2000, 0, 1))[0].xyz, few[0][0].xyz
    )


def training(folder, out, device="cpu", steps=30):
    sg.io.write_points(folder / "a.npz", hills(4000, 20, 20))
    data = ["--train", folder / "a.npz", "--points", 1200, "--steps", steps, "--save-every", 2, "--device", device]
    return ["train", *map(str, data), "--out", str(folder / out)]


def test_a_killed_run_resumes_to_the_same_model(tmp_path, capsys):
    arguments, saved = training(tmp_path, "m.pt"), tmp_path / "m_unfinished.pt"
    with started(SCRIPT, *arguments, log=tmp_path / "log") as process:
        while not saved.exists():
            assert process.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "m.pt").exists() and checkpoint.load(saved).voxel_size == 0.5
    with pytest.raises(SystemExit, match=r"unfinished run with other --seed and --voxel-size\. Pass --restart"):
        cli.main([*arguments, "--seed", "1", "--voxel-size", "0.4"])
    (tmp_path / "n_unfinished.pt").write_bytes(b"damaged")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        cli.main(arguments)
        assert "Resuming after step" in capsys.readouterr().out and not saved.exists()
        cli.main([*training(tmp_path, "n.pt"), "--restart"])
    finally:
        torch.set_num_threads(threads)
    resumed, unbroken = (checkpoint.load(tmp_path / name).state_dict().values() for name in ("m.pt", "n.pt"))
    assert all(map(torch.equal, resumed, unbroken))


@pytest.mark.parametrize(
    ("device", "ranks"),
    [("cpu", 2), pytest.param("cuda", 2, marks=needs_gpu), pytest.param("cuda", 1, marks=needs_gpu)],
    ids=["gloo", "gpu-gloo", "gpu-nccl"],
)
def test_training_under_torchrun(tmp_path, device, ranks):
    """Ranks that share a GPU meet through gloo, and a rank that has its own through NCCL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1"]
    sg.io.write_points(tmp_path / "b.npz", hills(3999, 20, 20))
    arguments = *training(tmp_path, "m.pt", device, steps=25), "--val", tmp_path / "b.npz"
    # The kernels have tests of their own, and this network's would take a minute to compile.
    variables = {"SPCONV_GS_BACKEND": "reference", "NCCL_SOCKET_IFNAME": "lo"} if device == "cuda" else {}
    command = "-m", "spconv_gs", "segmentation"
    printed = finish(*launch, "--master-port", port, *command, *arguments, log=tmp_path / "log", **variables)
    assert printed.count("Training on 1 file(s)") == printed.count("Saved the model") == 1
    assert (f"on 2 ranks on {device}" if ranks == 2 else "on cuda:0") in printed
    assert all(float(re.search(rf"{name} +\d+ +(\S+)", printed)[1]) > 0.9 for name in ("ground", "vegetation"))
    assert checkpoint.load(tmp_path / "m.pt").stem[1].bn.num_batches_tracked == 25
