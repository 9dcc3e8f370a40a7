"""What a training script loads: a rank file, bound to its model."""
