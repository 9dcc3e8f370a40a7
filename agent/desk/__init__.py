"""The gate for a person or a coding agent, who works from the command line: `flatstep try` and `flatstep bench`."""
