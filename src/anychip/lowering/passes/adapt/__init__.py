"""Passes that give a step room for adapters."""
