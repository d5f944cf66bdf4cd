"""The step loop and its books: plain Python with no torch, sockets or clock."""
