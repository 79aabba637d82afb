"""Finds the fastest config for a problem on a chip, and remembers it."""
