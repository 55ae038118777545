"""What a caller may say about a file that does not describe itself."""

from collections.abc import Sequence
from typing import NamedTuple


class Options(NamedTuple):
    columns: Sequence[str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
