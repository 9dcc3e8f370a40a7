"""Print the ranks' traces as rank files, with repeated layers folded into loops. No torch here.

`ranks` finds what differs between ranks, `segments` cuts the trace at the blocks' borders,
`sharing` picks the `parts` of unlike blocks that are printed once, from their `repeats` and after naming their
`numbers`, `functions` prints each segment, `driver` prints the `step` that calls them, and `file` joins it all.
No op is reordered. Views of weights alone are repeated, in each function that uses them.
"""
