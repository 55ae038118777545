"""Sparse convolution for PyTorch, as gather-scatter GEMMs over kernel maps."""

from spconv_gs import convert, io, migration, models, nn, stored_classes
from spconv_gs.backends import use_backend
from spconv_gs.batching import collate
from spconv_gs.exporting import Voxelizer, export
from spconv_gs.functional.lookup import coarsen, isin, lookup, take
from spconv_gs.functional.pool import broadcast
from spconv_gs.gemm import gs_gemm
from spconv_gs.indices import row_indices, sample_indices
from spconv_gs.inference import optimize, report, unoptimize
from spconv_gs.prefetch import build_maps
from spconv_gs.tensor import SparseTensor, cat
from spconv_gs.tensor import united as union
from spconv_gs.voxelization import devoxelize, voxelize

stored_classes.register()
migration.install()

__version__ = "0.1.0"
__all__ = [
    "SparseTensor",
    "Voxelizer",
    "broadcast",
    "build_maps",
    "cat",
    "coarsen",
    "collate",
    "convert",
    "devoxelize",
    "export",
    "gs_gemm",
    "io",
    "isin",
    "lookup",
    "models",
    "nn",
    "optimize",
    "report",
    "row_indices",
    "sample_indices",
    "take",
    "union",
    "unoptimize",
    "use_backend",
    "voxelize",
]
