"""Print the ranks' traces as rank files, with repeated layers folded into loops. No torch here.

`ranks` finds what differs between ranks, `segments` cuts the trace at the blocks' borders,
`functions` prints each segment, `driver` prints the `step` that calls them, and `file` joins it all.
No op is reordered. Views of weights alone are repeated, in each function that uses them.
"""
