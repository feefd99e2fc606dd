"""All that depends on what a model's outputs mean."""
