"""The benchmarker's code on the ranks. It reports times and digests, and decides nothing."""
