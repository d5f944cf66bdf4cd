"""Child processes and what connects them: messages, ZMQ sockets, replicas, placement and the coordinator."""
