"""Decoder language models, held as a config and tensors and worked on one layer at a time."""
