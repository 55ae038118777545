"""Stands in for cumm where it is absent, as far as voxelising needs it."""
