"""The network family of the shipped checkpoints: kernel ridge regression layers in front of the transformer.

Shapes in this package: B tables of R rows, of which N are labeled; F features; P basis channels; L kernel layers; and
K outputs, which are the classes, or for regression the value followed by zeros.
"""
