"""The unusual weights on which a step is checked. No torch here: the controller reads it."""

# New weights keep activations near 0, and huge ones saturate them. A wrong exp can be exact at both ends, and
# differ only on the way between them, which is where training goes.
SCALES = {"doubled": "2", "fourfold": "4", "eightfold": "8", "32-fold": "32", "tiny": "1e-12", "huge": "1e3"}

# Each stress, and how feedback describes it. A call without one is "ordinary".
STRESSES = {
    "moved": "The weights had been moved to new memory for this call.",
    **{name: f"The weights were scaled by {scale} for this call." for name, scale in SCALES.items()},
    "nonfinite": "One weight held an inf and a NaN for this call.",
}
