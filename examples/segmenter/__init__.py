"""The parts of examples/segmentation.py."""
