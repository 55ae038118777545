"""Checks kernels against the reference before their first use, on hardware that the suite has not run on."""
