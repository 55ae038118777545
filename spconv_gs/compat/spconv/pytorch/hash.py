"""spconv's table from integers to numbers, as sorted keys."""

import torch
from torch import Tensor

from kernel_maps.segments import group_by_first_appearance

__all__ = ["HashTable"]


class HashTable:
    """It grows as needed. A key keeps the last value that was inserted for it, and items come by ascending key."""

    def __init__(
        self, device: torch.device, key_dtype: torch.dtype, value_dtype: torch.dtype, max_size: int = -1
    ) -> None:
        if key_dtype not in (torch.int32, torch.int64):
            raise TypeError(f"keys must be int32 or int64, got {key_dtype}")
        self.key_dtype, self.value_dtype = key_dtype, value_dtype
        self._keys, self._values = (torch.empty(0, dtype=dtype, device=device) for dtype in (key_dtype, value_dtype))

    def insert(self, keys: Tensor, values: Tensor | None = None) -> None:
        """Without values, new keys get zero."""
        self._check(keys, values)
        given = self.query(keys)[0] if values is None else values.detach()
        keys, given = torch.cat([self._keys, keys]).flip(0), torch.cat([self._values, given]).flip(0)
        latest, _ = group_by_first_appearance(keys)
        self._keys, order = keys[latest].sort()
        self._values = given[latest[order]]

    def query(self, keys: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each key's value, written into `values` if given, and whether the key is absent."""
        self._check(keys, values)
        values = self._values.new_zeros(len(keys)) if values is None else values
        if not len(self._keys):
            return values, torch.ones_like(keys, dtype=torch.bool)
        places = torch.searchsorted(self._keys, keys.contiguous()).clamp_(max=len(self._keys) - 1)
        absent = self._keys[places] != keys
        return values.copy_(values.where(absent, self._values[places])), absent

    def insert_exist_keys(self, keys: Tensor, values: Tensor) -> Tensor:
        """Only for keys that are present. Returns 1 for each of the others."""
        self._check(keys, values)
        _, absent = self.query(keys)
        self.insert(keys[~absent], values[~absent])
        return absent.to(torch.uint8)

    def assign_arange_(self) -> Tensor:
        """Numbers the items from zero, and returns their count."""
        self._values = torch.arange(len(self._keys), dtype=self.value_dtype, device=self._keys.device)
        return self._keys.new_tensor([len(self._keys)])

    def items(self, max_size: int = -1) -> tuple[Tensor, Tensor, Tensor]:
        kept = slice(None if max_size < 0 else max_size)
        return self._keys[kept].clone(), self._values[kept].clone(), self._keys.new_tensor([len(self._keys)])

    def _check(self, keys: Tensor, values: Tensor | None) -> None:
        for name, given, own in (("keys", keys, self._keys), ("values", values, self._values)):
            if given is not None and (given.dtype, given.device, given.shape) != (own.dtype, own.device, (len(keys),)):
                raise ValueError(
                    f"{name} must be {own.dtype} of shape ({len(keys)},) on {own.device}, "
                    f"got {given.dtype} of shape {tuple(given.shape)} on {given.device}"
                )
