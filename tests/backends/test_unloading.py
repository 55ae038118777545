"""The copies that leave a graph's buffers."""

import torch

from helpers import DEVICE
from spconv_gs.backends.gpu_shared.unloading import unloader


def filled(*size, dtype=torch.float32):
    return torch.randint(1, 100, size, device=DEVICE).to(dtype)


def test_each_copy_has_its_rows_and_memory_of_its_own():
    cases = [
        (filled(700, 16), 513),
        (filled(9000, dtype=torch.uint8), 8192),
        (filled(9000, dtype=torch.uint8), 8193),
        (filled(9, 3, dtype=torch.float16), 1),
        (filled(9, 3, dtype=torch.bool), 7),
        (filled(9, 4, dtype=torch.int32), 0),
        (filled(9, 0), 5),
        (filled(2, 3, 5, dtype=torch.float64), None),
        (filled(dtype=torch.int64), None),
        (filled(9, 8)[:, :5], 6),
        (filled(9, 8).T, None),
        (filled(9, 3)[1:], 4),
        (torch.arange(5, device="cpu"), None),
    ]
    buffers, rows = map(list, zip(*cases, strict=True))
    unload = unloader(buffers, buffers[0].device)
    wanted = [(buffer if count is None else buffer[:count]).clone() for buffer, count in cases]
    copies = unload(rows)
    for buffer in buffers:
        buffer.zero_()
    for got, want in zip(copies, wanted, strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)
        assert got.untyped_storage().nbytes() == want.nbytes
    assert not any(each.any() for each in unload(rows))


def test_no_byte_beyond_a_copy_is_written():
    buffer, memory = filled(50, dtype=torch.uint8), torch.zeros(64, dtype=torch.uint8, device=DEVICE)
    buffer.new_empty = lambda size: memory[: size[0]]
    unloader([buffer], buffer.device)([21])
    assert torch.equal(memory[:21], buffer[:21]) and not memory[21:].any()
