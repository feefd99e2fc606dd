"""The ways in for a model: a live module, a file or a name."""
