"""Read, pin, rank and select skills. Knows nothing of money."""
