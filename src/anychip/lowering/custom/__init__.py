"""What users add to lowering, as a file keeps it: their kernels and their tuning."""
