"""What the GPU back ends share beside their maps: padding, split fp32, and the shares of a weight gradient."""
