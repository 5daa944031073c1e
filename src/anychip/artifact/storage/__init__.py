"""The bytes of a file: its header, its sections, and their place in memory."""
