"""A deployment on several machines: the head's side, a node's side, and Ray."""
