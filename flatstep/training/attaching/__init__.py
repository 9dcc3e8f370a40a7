"""`attach`, which runs inside the user's script.

`in_place` puts a `router` in front of the model's `forward` (`forwarding`). That sends each training call through a
file from the `shelf` (`bound_file`, `flat_call`), or runs it eagerly and has the `recorder` watch it.
In a flat call, `model_python` guards the model, and `check`, `eager_graph` and `entangled` keep autograd's results
eager's. An `update_router` does the same for the optimizer's steps.
"""
