"""The samples of the README and the manual run, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import torch

import spconv_gs as sg
from clouds import library
from helpers import DEVICE, cloud
from spconv_gs.__main__ import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def pages_with(text):
    return pytest.mark.parametrize("page", [page for page in PAGES if text in page.read_text()], ids=lambda p: p.name)


def commands_in(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", "")
    return re.findall(r"(?:examples/segmentation.py|spconv[-_]gs segmentation) (.*)", blocks)


@pytest.fixture
def scans(tmp_path, monkeypatch):
    """Writes the files that the samples name into a new working folder."""
    monkeypatch.chdir(tmp_path)

    def write():
        library("laspy")
        from spconv_gs.segmentation import synthetic

        for seed, name in enumerate(("tile.laz", "tiles/train/a.laz", "tiles/val/b.laz")):
            scene = synthetic.scene(seed)
            scene.points = scene.points[(scene.x < 20) & (scene.y < 20)]
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            scene.write(name)

    return write


@pages_with("```python")
def test_python_samples(page, scans, monkeypatch):
    layers = sg.nn.SubMConv3d(4, 16, 3), sg.nn.BatchNorm(16), sg.nn.ReLU(), sg.nn.SubMConv3d(16, 16, 3)
    x = sg.SparseTensor(torch.randn(60, 4, device=DEVICE), cloud(60))
    names = {"torch": torch, "sg": sg, "model": torch.nn.Sequential(*layers).to(DEVICE), "x": x}
    # What torchrun would set for one rank.
    launch = dict(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    for name, value in (launch | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    names = {} if page.name == "README.md" else names
    for needs_gpu, code in re.findall(r"(<!-- needs a GPU -->\n+)?```python\n(.*?)```", page.read_text(), re.DOTALL):
        if ".laz" in code:
            scans()
        if DEVICE.type == "cuda" or not needs_gpu:
            exec(compile(code, page.name, "exec"), names)
    if page.name == "README.md":
        assert names["logits"].shape == (5000, 20) and "eagerly" not in names["fast"].report()


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)], ids=lambda page: page.name)
def test_commands_of_segmentation(page, scans, capsys):
    """In this process and for two steps. A command that starts with torchrun runs as one rank."""
    scans()
    for command in commands_in(page):
        arguments = shlex.split(command, comments=True)
        main(["segmentation", *arguments, *["--steps", "2", "--points", "2000"] * (arguments[0] == "train")])
        assert re.search(r"Saved the model|Wrote 1 labelled|mIoU", capsys.readouterr().out), command


@pages_with("](")
def test_links(page):
    for name, anchor in re.findall(r"\]\(([\w/.]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths(page):
    pattern = r"(?<![\w/.-])((?:csrc|examples|kernel_maps|spconv_gs|tests)/[\w/.]*)(?:{([\w,]+)}([\w.]*))?"
    found = re.findall(pattern, page.read_text())
    paths = [(start + word + end).rstrip(".") for start, words, end in found for word in words.split(",")]
    assert [path for path in paths if not (ROOT / path).exists() and "NAME" not in path] == []


def test_the_pictures_can_be_drawn_again(tmp_path):
    library("matplotlib")
    import plot_kernel_map
    import plot_speed

    table = "Text\n\n| Case | spconv | `a` | b |\n|---|---|---|---|\n| Infer x | 9.5 | | 2 (4.8x) |\n\nMore"
    assert plot_speed.read_times(table) == {"Infer x": {"spconv": 9.5, "b": 2}}
    for script in (plot_speed, plot_kernel_map):
        script.main(["--out", str(tmp_path / f"{script.__name__}.png")])
    assert [path.read_bytes()[:4] for path in tmp_path.iterdir()] == [b"\x89PNG"] * 2
