"""Calls of the public functions as plain data: what the sweep tunes and the benchmark times."""
