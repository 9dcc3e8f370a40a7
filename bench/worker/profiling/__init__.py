"""Where a step's time goes, short enough for a prompt."""
