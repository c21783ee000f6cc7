"""Records the fixtures of `tests/released` with the code of an earlier release. See `docs/development.md`."""
