"""Run-time checks of indices and of the model's own assertions, which compiled code reports as faults."""
