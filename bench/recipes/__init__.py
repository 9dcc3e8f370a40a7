"""`flatstep recipes`: a layer in bf16 and in fp8, over a list of shapes."""
