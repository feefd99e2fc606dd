"""What `secateur demo` runs, and the sample of Fashion-MNIST that it runs on."""
