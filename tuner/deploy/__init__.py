"""Turns a recipe into running processes: a supervised deployment, or a temporary server for one command.

`tune up` makes a plan (plan/), and gives it to a supervisor (supervisor/), which starts the processes (processes/,
external/, cluster/) and keeps them running. Later commands find the supervisor through the registry (registry/).
"""
