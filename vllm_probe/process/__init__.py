"""What runs inside each process of a server, whatever the engine generation."""
