"""What spconv knows of torch."""

import torch
from packaging.version import Version

PYTORCH_VERSION = list(Version(torch.__version__).release)
TORCH_HAS_AMP = True
