"""Data that earlier releases stored, the public surface that they offered, and the tests that both still work."""
