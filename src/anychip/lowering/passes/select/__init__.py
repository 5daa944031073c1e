"""Passes that replace an op by the launch of a kernel."""
