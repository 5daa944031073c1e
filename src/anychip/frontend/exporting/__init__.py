"""Run `torch.export`: prepare its example inputs, and trace what it cannot take as written."""
