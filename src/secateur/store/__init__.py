"""Records, files and the queue: what the API and the workers share. No torch.

Functions that take a `Connection` run inside their caller's transaction.
"""
