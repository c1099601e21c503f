"""From a validated body to the requests that the engine takes."""
