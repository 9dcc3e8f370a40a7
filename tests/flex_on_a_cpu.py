"""torch refuses to train through flex attention on a CPU, since Inductor has no kernel. Other backends need none."""

from torch.nn.attention import flex_attention

flex_attention._validate_device = lambda *_: None
