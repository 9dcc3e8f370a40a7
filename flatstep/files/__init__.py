"""Settings, manifests, recordings and rank files as they are stored, and the checks of those. No torch here."""
