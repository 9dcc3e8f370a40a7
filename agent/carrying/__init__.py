"""Carrying promoted work over to a workload that has been flattened again. It only proposes: the gate judges."""
