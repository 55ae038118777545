"""Compiling on first use, and the caches of what was compiled."""
