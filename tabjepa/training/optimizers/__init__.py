"""The built-in optimizers, the learning-rate schedule, and weight averaging."""
