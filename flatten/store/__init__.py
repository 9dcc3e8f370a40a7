"""What lies under `targets/`, and the git repository that keeps it. No torch here."""
