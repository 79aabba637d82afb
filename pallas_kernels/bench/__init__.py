"""The benchmark: our public functions beside the libraries that they compete with."""
