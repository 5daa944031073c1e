"""The compile cache: generated code by module, and whole artifacts by model."""
