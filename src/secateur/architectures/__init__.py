"""Networks that can be built by name, for files that hold weights alone."""
