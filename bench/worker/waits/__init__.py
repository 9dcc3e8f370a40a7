"""Find a missing wait from the order of a step's calls alone, however its streams and collectives are timed."""
