"""Readers and writers of table files. The entry points are in `reader` and `writer`."""
