"""Low-rank factors in place of convolutions and linears."""
