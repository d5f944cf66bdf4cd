"""Where tune keeps files, and how it writes them."""
