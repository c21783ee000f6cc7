"""The `replica` family: the network of the paper's authors, as their public code defines it."""
