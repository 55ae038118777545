"""The copies into and out of a graph's buffers."""

import pytest
import torch

from helpers import DEVICE, needs_gpu
from spconv_gs.backends.gpu_shared import copies as module
from spconv_gs.backends.gpu_shared.copies import Copies


def filled(*size, dtype=torch.float32):
    return torch.randint(1, 100, size, device=DEVICE).to(dtype)


def planned(*buffers):
    copies = Copies(len(buffers), buffers[0].device)
    return copies, copies.plan(buffers)


@pytest.mark.parametrize("programs", [66, 2])
def test_each_copy_has_its_rows_and_memory_of_its_own(programs, monkeypatch):
    monkeypatch.setattr(module, "_PROGRAMS", programs)
    cases = [
        (filled(7000, 16), 5130),
        (filled(70000, dtype=torch.uint8), 65536),
        (filled(70000, dtype=torch.uint8), 65537),
        (filled(9, 3, dtype=torch.float16), 1),
        (filled(9, 3, dtype=torch.bool), 7),
        (filled(9, 4, dtype=torch.int32), 0),
        (filled(9, 0), 5),
        (filled(2, 3, 5, dtype=torch.float64), None),
        (filled(dtype=torch.int64), None),
        (filled(9, 8)[:, :5], 6),
        (filled(9, 2, 3).mT, 6),
        (filled(9, 8).T, None),
        (filled(9, 3)[1:], 4),
    ]
    buffers, rows = zip(*cases, strict=True)
    wanted = [(buffer if count is None else buffer[:count]).clone() for buffer, count in cases]
    copies, read = planned(*buffers)
    first = copies.to_new_tensors(rows)
    copies.launch()
    assert first[0].all()  # This waits for the launch.
    for buffer in read:
        buffer.zero_()
    second = copies.to_new_tensors(rows)
    copies.launch()
    assert not any(each.any() for each in second)
    for got, want in zip(first, wanted, strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)
        assert got.untyped_storage().nbytes() == want.nbytes


@pytest.mark.parametrize("view", [lambda x: x[:21], lambda x: x[3:24], lambda x: x[:42:2], lambda x: x[0].expand(21)])
def test_a_tensor_fills_the_first_rows_alone(view):
    copies, (buffer,) = planned(torch.zeros(64, dtype=torch.uint8, device=DEVICE))
    _held = copies.from_tensor(given := view(filled(50, dtype=torch.uint8)))
    copies.launch()
    assert torch.equal(buffer[:21], given) and not buffer[21:].any()


@needs_gpu
def test_the_table_outlasts_its_owner_until_the_launch_has_run():
    """A loader's thread would soon write to pinned memory that was free."""
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            copies, (buffer,) = planned(filled(99))
            (copy,) = copies.to_new_tensors([None])
            copies.launch()  # Loading a kernel may wait for the GPU.
            copy.zero_()
            size, address = len(copies._table) + len(copies._tasks), copies._table.data_ptr()
            torch.cuda._sleep(10**9)
            copies.launch()
            del copies
            assert torch.zeros(size, dtype=torch.int64, device="cpu", pin_memory=True).data_ptr() != address
            assert torch.equal(copy, buffer)
