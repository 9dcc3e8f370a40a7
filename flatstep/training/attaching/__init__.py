"""`attach`, which runs inside the user's script.

`in_place` gives the model an `attachment`, which puts a `router` behind each method that the script trains through
(`forwarding`). That sends each training call through a file from the `shelf` (`bound_file`, `flat_call`), or runs it
eagerly and has a `recorder` watch it. Where ranks share a call, a `block_mesh` has them decide alike.
`closing` sums the run up, with a `forecast` after a recording.
In a flat call, `model_python` guards the model, and `check`, `eager_graph` and `entangled` keep autograd's results
eager's. An `update_router` does the same for the optimizer's steps.
"""
