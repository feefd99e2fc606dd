"""Which channels are tied together, and cutting them."""
