"""The back end for CPUs: C++ through the system's compiler."""
