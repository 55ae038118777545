"""Two ranks against one process on the joined batch."""

import json

import pytest

from helpers import needs_gpu
from processes import ROOT, started


@pytest.mark.parametrize(
    ("device", "norms"),
    [("cpu", "frozen"), ("cpu", "synced"), pytest.param("cuda", "synced", marks=needs_gpu)],
    ids=["frozen", "stand-in", "gpu"],
)
def test_two_ranks_give_the_gradients_of_the_joined_batch(tmp_path, device, norms):
    pytest.importorskip("tqdm", reason="segmentation needs tqdm")
    logs, script = [tmp_path / f"{rank}.log" for rank in range(2)], ROOT / "tests/support/two_ranks.py"
    with (
        started(script, 0, tmp_path, device, norms, log=logs[0]) as first,
        started(script, 1, tmp_path, device, norms, log=logs[1]) as second,
    ):
        assert (first.wait(300), second.wait(300)) == (0, 0), "\n".join(log.read_text()[-3000:] for log in logs)
    for rank in range(2):
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        print(f"rank {rank}: {errors}")
        assert len(errors) == 16 + 4 * (norms == "synced") + (device == "cuda" or norms == "frozen")
        assert not {case: error for case, error in errors.items() if not error < (0.05 if "autocast" in case else 2e-5)}
