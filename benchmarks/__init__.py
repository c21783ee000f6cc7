"""Speed and memory benchmarks. Run each from the repository root: `python -m benchmarks.NAME`."""
