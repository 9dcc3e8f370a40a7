"""The command lines, and what they show: the terminal's display and the report."""
