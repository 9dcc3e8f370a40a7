"""`flatstep sweep`: a whole training step, optimizer included, at each point of a grid of settings."""
