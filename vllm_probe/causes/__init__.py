"""One file for each cause of slow requests."""
