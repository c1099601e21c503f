"""The faster kernels that Paddle's device builds have, and their graphs."""
