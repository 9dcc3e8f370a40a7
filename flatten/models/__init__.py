"""The one name in here that the manual shows."""
