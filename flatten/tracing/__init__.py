"""Trace forward and backward on one rank, into plain data. All use of torch's tracing internals is here."""
