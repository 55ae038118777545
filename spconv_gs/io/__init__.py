"""Point-cloud files. A format's library is imported when a file of that format is first used."""

from spconv_gs.io.cloud import PointCloud
from spconv_gs.io.formats import SUFFIXES, read_points, write_points

__all__ = ["SUFFIXES", "PointCloud", "read_points", "write_points"]
