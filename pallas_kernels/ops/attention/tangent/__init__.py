"""Forward mode: the tangent of attention, as an operation of its own."""
