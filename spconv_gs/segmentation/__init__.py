"""`spconv-gs segmentation`: training a network that labels point clouds, and labelling with it."""
