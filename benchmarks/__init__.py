"""Speed and memory, beside peers and ceilings. docs/performance.md has the method and figures."""
