"""Cost models fitted to measurements, and meeting a measured budget with them."""
