"""`flatstep compare`: one workload in several modes, which take turns on the same inputs."""
