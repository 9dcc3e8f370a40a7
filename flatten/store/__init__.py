"""The git repository that keeps the files under `targets/`, and what may go into it. No torch here."""
