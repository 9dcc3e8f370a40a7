"""Run a rank file so that its faults of memory show. `bench.gate.safety` directs it."""
