"""A GPU's part, played by the host: its threads, ATen's numerics on it, and the ops that torch picks for it."""
