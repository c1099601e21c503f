"""Stand-ins for the chips' kernels, so that their backends run on a CPU."""
