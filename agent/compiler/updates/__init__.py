"""An optimizer's whole step as one kernel, which finds the tensors in a table of addresses.

`formulas` has what happens to one element, with ATen's numerics on each device. `loops` walks the table, and `entries`
is the Python that fills it.
"""
