"""Run iree-compile, and edit the module at IREE's flow and stream levels."""
