"""What the tests share: checks against PyTorch, Hugging Face folders, and stand-ins."""
