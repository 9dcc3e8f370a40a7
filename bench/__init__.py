"""The judge and the stopwatch. `Gate` decides whether a candidate is byte-equal and faster.

Nothing that the controller imports here imports torch. `bench.worker` is what runs on the ranks.
"""
