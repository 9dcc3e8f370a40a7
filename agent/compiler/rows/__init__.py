"""Find the rows of a forward pass that cannot change the loss. The analysis sees only ATen ops, and knows no device."""
