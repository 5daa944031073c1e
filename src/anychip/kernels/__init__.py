"""Kernel sources, when each applies, and its configurations."""
