"""`flatstep report` and `flatstep status`: what runs have done, for people."""
