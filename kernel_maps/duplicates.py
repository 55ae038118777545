"""Rows that share a site."""

import torch
from torch import Tensor

from kernel_maps.segments import accumulator_dtype, sum_rows

# So many terms can be added in sequence in fp32.
_SHORT_SUM = 256


class Duplicates:
    """Gives each site with several rows one extra row that holds their sum.

    A table can then still read one row for each offset, and no kernel needs to know of duplicates.
    """

    def __init__(self, first_rows: Tensor) -> None:
        rows = torch.arange(len(first_rows), device=first_rows.device)
        self.is_first = first_rows == rows
        counts = first_rows.bincount(minlength=len(rows))
        shared = counts > 1
        extra_row = shared.cumsum(0) - 1
        members = shared[first_rows].nonzero()[:, 0]
        self._groups, order = extra_row[first_rows[members]].sort(stable=True)
        self._members = members[order]
        sizes = counts[shared]
        self._starts = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        self._short = bool((sizes <= _SHORT_SUM).all())
        self.rows_with_sums = len(rows) + len(sizes)
        # For each row, the row that holds its site's sum.
        self.stand_ins = torch.where(shared, len(rows) + extra_row, rows)[first_rows].int()

    def append_sums(self, features: Tensor) -> Tensor:
        """Outside autograd. A sum that the dtype cannot hold becomes infinite."""
        sums, extended = self._sums(features), features.new_empty(self.rows_with_sums, features.shape[1])
        extended[: len(features)], extended[len(extended) - len(sums) :] = features, sums
        return extended

    def append_shared(self, values: Tensor) -> Tensor:
        """For values that the rows of a site have in common: its extra row gets them too."""
        extended = torch.nn.functional.pad(values, (0, 0, 0, self.rows_with_sums - len(values)))
        extended[self.stand_ins[: len(values)]] = values
        return extended

    def append_scaled_sums(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """For linear operations, whose result may fit fp16 where a sum does not.

        In fp16 all rows are divided by a power of two, [1] in fp32, by which the caller multiplies its result. That is
        1 unless a sum would overflow, and is found without a read-back.
        """
        if features.dtype is not torch.float16 or not features.shape[1]:
            return self.append_sums(features), None
        sums, extended = self._sums(features), features.new_empty(self.rows_with_sums, features.shape[1])
        largest = torch.linalg.vector_norm(sums.nan_to_num(0, 0, 0), torch.inf).view(1)
        # Rounding may leave the quotient just above 65504, which fp16 still rounds down to that.
        factor = largest.div_(torch.finfo(torch.float16).max).log2_().ceil_().relu_().exp2_()
        torch.div(features, factor, out=extended[: len(features)])
        torch.div(sums, factor, out=extended[len(extended) - len(sums) :])
        return extended, factor

    def _sums(self, features: Tensor) -> Tensor:
        terms = features.index_select(0, self._members).to(accumulator_dtype(features.dtype))
        if self._short and terms.numel():
            return torch.segment_reduce(terms, "sum", offsets=self._starts, unsafe=True)
        return sum_rows(terms, self._groups, len(self._starts) - 1)


class FewDuplicates(Duplicates):
    """The same in tensors of fixed sizes, with no read-back. They hold only if `fit`, a tensor, is true."""

    def __init__(self, first_rows: Tensor, most_members: int) -> None:
        """Rows of padding have the first row -1."""
        rows, most_sites = torch.arange(len(first_rows), device=first_rows.device), most_members // 2
        self.is_first, real = first_rows == rows, first_rows >= 0
        first_rows = first_rows.where(real, rows)
        counts = torch.zeros_like(rows).scatter_add_(0, first_rows, torch.ones_like(rows))
        extra_row = ((shared := counts > 1).cumsum(0) - 1).clamp_(max=most_sites - 1)
        is_member = shared[first_rows]
        groups, order = extra_row[first_rows].int().where(is_member, most_sites).sort(stable=True)
        self._groups = groups[:most_members]
        self._members = order[:most_members].where(self._groups < most_sites, 0)
        self._starts = torch.searchsorted(self._groups, torch.arange(most_sites + 1, device=rows.device).int())
        self._short, self.rows_with_sums = True, len(rows) + most_sites
        self.stand_ins = torch.where(shared, len(rows) + extra_row, rows)[first_rows].int()
        self.fit = (is_member.sum() <= most_members) & (counts.max() <= _SHORT_SUM)
