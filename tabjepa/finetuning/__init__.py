"""Fine-tuning of a checkpoint on a user's tables."""
