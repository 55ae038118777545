"""Keeps cached maps safe when one grid is used on several CUDA streams."""

import torch

# By device and handle. Making one costs the host more than all else that a new grid does here, and none is ever freed.
_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


def current_handle(device_index: int) -> int:
    """Every layer asks, so an engine may put a cheaper function in its place."""
    return torch.cuda.current_stream(device_index).cuda_stream


class StreamOrder:
    """Shared by a grid and everything derived from it.

    Users order their own tensors between streams, but cannot see the maps that a call builds or reads.
    """

    def __init__(self, device: torch.device) -> None:
        self._device_index = device.index if device.type == "cuda" else None
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._latest: int | None = None
        self.join()

    def join(self) -> None:
        """Make the current stream wait for what was built on another."""
        if self._device_index is None:
            return
        handle = current_handle(self._device_index)
        # A capture may not wait on outside work; torch synchronises before it starts one.
        if handle == self._latest or torch.cuda.is_current_stream_capturing():
            return
        if (key := (self._device_index, handle)) not in _streams:
            _streams[key] = torch.cuda.current_stream(self._device_index)
        stream = self._streams[handle] = _streams[key]
        if self._latest is not None:
            stream.wait_stream(self._streams[self._latest])
        self._latest = handle

    def __del__(self) -> None:
        # Freed memory returns to the stream that allocated it, which must first let the readers finish.
        if self._latest is not None and len(self._streams) > 1:
            latest = self._streams.pop(self._latest)
            for stream in self._streams.values():
                stream.wait_stream(latest)
