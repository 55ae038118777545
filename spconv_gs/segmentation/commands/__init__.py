"""One module for each command of `spconv-gs segmentation`."""
