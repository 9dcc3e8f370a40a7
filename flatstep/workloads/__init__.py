"""The workload as plain PyTorch runs it, which every rank file must equal. For workers and training scripts."""
