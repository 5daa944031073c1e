"""Passes that remove work, or bring it into the form that fusion matches."""
