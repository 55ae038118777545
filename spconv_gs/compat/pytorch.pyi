# For type checkers and editors, which do not see the alias that `__init__.py` makes.
from spconv_gs.compat.spconv.pytorch import *  # noqa: F403
