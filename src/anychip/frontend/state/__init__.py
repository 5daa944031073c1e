"""State that torch.export does not see, found and moved into buffers."""
