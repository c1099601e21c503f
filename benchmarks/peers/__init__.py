"""The `cpu` backend beside other CPU engines. `python -m benchmarks.peers` measures them."""
