"""Readers of data that earlier releases stored."""
