"""transformers' clean_up_tokenization_spaces."""

# What it takes the spaces out of, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def cleaned_up(text: str) -> str:
    """The text without its spaces before punctuation and in contractions."""
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
