"""Models, inputs and expected answers as data, so that any tier and any device can run them."""
