"""The exchangeable components of a recipe, built-in or custom: how settings name them, their source, and loading."""
