"""Reading a model's tensors, and handing each rank its share of them."""
