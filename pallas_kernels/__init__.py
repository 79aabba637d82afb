"""Self-tuning matmul and flash attention kernels for JAX, written in Pallas."""
