"""Dataset condensation: a few synthetic images that train like many."""
