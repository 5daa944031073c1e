"""A call's arguments and results: checks, conversions, and exchange with NumPy, torch and DLPack."""
