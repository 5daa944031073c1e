"""Files, processes, threads and progress. Nothing here knows about models."""
