"""A run's folder and its event log, which is the run's only state."""
