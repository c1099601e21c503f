"""What happens to the model between requests: start-up, sleep and weight updates."""
