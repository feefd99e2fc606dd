"""Choosing the channels and weights to remove."""
