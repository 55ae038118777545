"""One module for each command of examples/segmentation.py."""
