"""An artifact to a callable `Model`. Imports neither PyTorch nor the compiler."""
