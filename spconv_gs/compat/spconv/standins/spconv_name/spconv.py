"""What `import spconv` finds in a child of a process that called `install`. It replaces itself."""

import os

from spconv_gs.compat import install
from spconv_gs.compat.aliasing import OPTIMIZES
from spconv_gs.compat.spconv.backbones import optimize_backbones

install()
if os.environ.get(OPTIMIZES):
    optimize_backbones()
