"""Passes that change the types in which values and weights are held."""
