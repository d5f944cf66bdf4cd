"""How commands find a running deployment: its record, port, log and control socket."""
