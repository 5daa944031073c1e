"""Replay: making a call from its module's launch plan, as one recorded graph that the caller's own thread launches.

`runner.Runner` does that on any backend that has a `recorder.Recorder`. `methods` and `steps` bring it a method's
tensors and a generation step's.
"""
