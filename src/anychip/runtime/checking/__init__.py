"""Check compiled methods and generation steps on a device, against the answers that their file stores."""
