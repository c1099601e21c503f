"""What the checks are made with: models, references, tolerances and drivers."""
