"""A model: its graph, its interpreter, and the `nn.Module` around them."""
