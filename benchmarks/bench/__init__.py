"""`make bench`: Secateur beside Torch-Pruning and a plain PyTorch loop."""
