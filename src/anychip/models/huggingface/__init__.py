"""Models of transformers, sentence-transformers and timm, from a folder or the Hub."""
