"""What is worth knowing before a study starts: whether its custom components work (`checks`), and its `cost`."""
