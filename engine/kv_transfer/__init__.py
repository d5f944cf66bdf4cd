"""The workers' half of KV transfer, and the stores that hold its entries.

connector_worker.py runs the loads and saves, and blocks.py turns cache blocks into entries (entries.py) and back.
snapshots.py adds the entries of a recurrent state.
There are three stores behind interface.py: a folder, a Valkey or Redis server, and a process of tune's own. That
embedded store is started by embedded.py, runs server.py, and is reached through embedded_client.py.
"""
