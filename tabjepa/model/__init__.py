"""The network interface, the checkpoint format, and one package per network family.

Shapes in this package: a batch has B tables of R rows and C columns, with the target column last. M of its cells are
queried, and D is `ModelSettings.width`.
"""
