"""Building blocks for Mosaic GPU kernels on Hopper. Each also has a form that Pallas's interpreter runs."""
