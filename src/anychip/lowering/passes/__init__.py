"""One pass for each file. `lowering.pipeline` puts them in order."""
