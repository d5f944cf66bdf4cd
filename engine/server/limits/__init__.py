"""What a request costs, and whether there is room for it."""
