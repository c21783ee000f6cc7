"""The default network family: a transformer whose tokens are cells."""
