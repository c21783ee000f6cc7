"""The experiments of "Towards Benchmarking Foundation Models for Tabular Data With Text" (TextTabBench)."""
