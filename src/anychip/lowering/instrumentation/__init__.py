"""Programs that are derived from a model's in order to check it: its isolated ops, and its traced code."""
