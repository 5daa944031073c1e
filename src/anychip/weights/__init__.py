"""Weight recipes, layouts and their replay, in NumPy alone."""
