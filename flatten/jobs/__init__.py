"""What runs in a worker: the process itself, and the jobs that the controller starts in it."""
