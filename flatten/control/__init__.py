"""The controller's part in flattening: it starts the workers, proves their trace, and commits it. No torch here."""
