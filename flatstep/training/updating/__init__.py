"""An optimizer's step through a rank file. Training and the gate both take this path."""
