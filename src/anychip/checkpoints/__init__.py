"""Checkpoints given as `weights=`: read one, refuse one of another model, and adopt its folder's settings."""
