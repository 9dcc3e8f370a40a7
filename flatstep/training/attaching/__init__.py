"""`attach`, which runs inside the user's script.

`in_place` puts a `router` in front of the model's `forward` (`forwarding`). That sends each training call through a
file from the `shelf` (`bound_file`, `flat_call`), or runs it eagerly and has the `recorder` watch it.
An `update_router` does the same for the optimizer's steps.
"""
