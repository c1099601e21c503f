"""Adapters that let trainers and evaluations use this engine, on machines that cannot have vLLM."""
