"""From a problem to a running kernel: batching, sharding, and the choice of implementation."""
