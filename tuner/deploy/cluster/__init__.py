"""A deployment on several machines.

The head's `NodeManager` starts processes on other machines through the `NodeAgent` that runs on each. A person starts
the agents with `tune up --headless` (headless.py), or Ray starts them (on_ray.py).
"""
