"""The worker: a Celery parent that supervises, and a process for each job that computes.

Only `compute`, `preload`, `probe` and `threads` import torch, and only in the parent's descendants.
"""
