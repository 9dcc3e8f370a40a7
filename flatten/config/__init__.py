"""What the user chooses: the target, the settings and the model, and the checks of those. No torch here."""
