"""Running models over data, and scoring and comparing them."""
