"""`ExpertParallel`, for a workload's `ep_plan`."""

from flatstep.workloads.models.moe import ExpertParallel

__all__ = ["ExpertParallel"]
