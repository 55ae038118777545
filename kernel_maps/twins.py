"""Rows that share a site."""

import torch
from torch import Tensor

from kernel_maps.segments import sum_rows, take_rows
from kernel_maps.table import Table


class Twins:
    """Gives each site with several rows one extra row that holds their sum.

    A table can then still read one row for each offset, and no kernel needs to know of duplicates.
    """

    def __init__(self, first_rows: Tensor) -> None:
        rows = torch.arange(len(first_rows), device=first_rows.device)
        self.is_first = first_rows == rows
        shared = torch.zeros_like(self.is_first).index_fill_(0, first_rows[~self.is_first], True)
        extra_row = shared.cumsum(0) - 1
        self._members = shared[first_rows].nonzero()[:, 0]
        self._groups = extra_row[first_rows[self._members]]
        self._extra_rows = int(shared.sum())
        # For each row, the row that holds its site's sum.
        self.stand_ins = torch.where(shared, len(rows) + extra_row, rows)[first_rows].int()

    def append_sums(self, features: Tensor) -> Tensor:
        sums = sum_rows(take_rows(features, self._members), self._groups, self._extra_rows)
        return torch.cat([features, sums.to(features.dtype)])

    def redirect(self, table: Table) -> None:
        """Point entries that name a shared site's first row at its sum."""
        for entries in table.entries.split(32):
            entries.copy_(torch.where(entries >= 0, self.stand_ins[entries], -1))
