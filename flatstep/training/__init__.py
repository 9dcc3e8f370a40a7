"""`attach`, `load_step` and the optimizer's step: all that runs inside a training script."""
