"""A compile's checks against PyTorch: the passes, each heavy op alone, and the state that methods share."""
