"""Building blocks for Mosaic GPU kernels on Hopper."""
