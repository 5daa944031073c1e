"""A `Program` and a `Target` to an IREE module: passes, kernel choice, iree-compile."""
