"""The processes that torchrun starts, or the one that runs alone."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Value = TypeVar("Value")


class Ranks(NamedTuple):
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def of_this_process(cls, device: torch.device) -> "Ranks":
        if not _is_launched():
            return cls(device)
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            torch.cuda.set_device(device)
        return cls(device, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    @contextlib.contextmanager
    def joined(self, in_step: bool = True) -> Iterator[None]:
        """Ranks that do not work in step pass no tensors, and may wait for each other as long as a survey takes."""
        if not _is_launched():
            yield
            return
        # NCCL needs a GPU for each rank.
        has_own_gpu = self.device.type == "cuda" and int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
        patience = None if in_step else datetime.timedelta(days=7)
        dist.init_process_group("nccl" if has_own_gpu and in_step else "gloo", timeout=patience)
        yield
        # Not after an error: that would wait for the other ranks, which torchrun stops once this one has exited.
        dist.destroy_process_group()

    def share(self, model: nn.Module) -> nn.Module:
        """`model` itself gets the synchronised norms, and keeps its state dict's keys. They need a GPU."""
        if not _is_launched():
            return model
        if self.device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return nn.parallel.DistributedDataParallel(model)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. It waits for them all."""
        values = [value] * self.size
        if _is_launched():
            dist.all_gather_object(values, value)
        return values

    def mean(self, value: Tensor) -> Tensor:
        if _is_launched():
            dist.all_reduce(value := value.clone())
        return value / self.size

    def say(self, message: str) -> None:
        if self.rank == 0:
            print(message, flush=True)


def _is_launched() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()
