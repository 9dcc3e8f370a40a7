"""An optimizer's step through a rank file. Training and the gate both take this path.

`intercepting` hands the script's calls of `unscale_`, `clip_grad_norm_` and `step` to a `flat_update`. Between those
calls the gradients are `held`, so that the multiplication of clipping can wait for the update's own pass.
"""
