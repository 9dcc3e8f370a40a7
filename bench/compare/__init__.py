"""`flatstep compare`: one workload in several modes, interleaved on the gate's stopwatch."""
