"""How the cost of work that lives long grows with its size."""
