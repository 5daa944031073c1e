"""Users' kernels and tuning, as a file keeps them for a rebuild."""
