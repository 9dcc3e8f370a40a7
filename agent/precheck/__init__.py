"""Find a candidate's typos before it gets a device: read its Python, and compile its kernels."""
