"""An exported FX graph: editing it, its symbolic sizes, its nodes' origins, and its import into MLIR."""
