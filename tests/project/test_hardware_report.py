"""The report for owners of other hardware."""

from types import SimpleNamespace

import pytest
import torch

import hardware_report


def test_every_step_is_reported_however_it_ends(monkeypatch, tmp_path):
    scripts = {
        "Long": "print(*range(1000), sep='\\n')",
        "Killed": "import os; print('before', flush=True); os.kill(os.getpid(), 9)",
        "Stuck": "import time; print('waiting', flush=True); time.sleep(60)",
    }
    monkeypatch.setattr(hardware_report, "steps", lambda: {title: ["-c", code] for title, code in scripts.items()})
    monkeypatch.setattr(hardware_report, "DEVICE", torch.device("cuda:0"))
    monkeypatch.setattr(torch, "get_device_module", lambda _: SimpleNamespace(get_device_name=lambda _: "Some GPU"))
    assert hardware_report.main(["--out", str(tmp_path / "new/report.md"), "--minutes", "0.04"]) == 1
    text = (tmp_path / "new/report.md").read_text()
    parts = [
        "- Some GPU",
        "- torch 2.",
        "Long: passed",
        "199\n[600 lines left out]\n800",
        "Killed: FAILED with status -9",
    ]
    assert all(part in text for part in [*parts, "before", "Stuck: FAILED to finish", "waiting"])


def test_it_needs_an_accelerator(monkeypatch):
    monkeypatch.setattr(hardware_report, "DEVICE", torch.device("cpu"))
    with pytest.raises(SystemExit, match="finds no GPU or NPU"):
        hardware_report.main([])
