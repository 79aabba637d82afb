"""Facts about chips, and the building blocks that kernels for them share."""
