"""Datasets as people save them, and batches as models need them."""
