"""Read, match and edit torch-dialect IR."""
