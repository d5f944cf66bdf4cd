"""A program for `external`: a server that answers in a fixed time, as many at once as it has slots."""

import os
import sys
import threading
import time

from scripted_server import Exchange, _Server

port, slots, seconds = int(sys.argv[1]), int(sys.argv[2]), float(os.environ.get("ANSWER_S", "0.05"))
if slots < 1:
    sys.exit("out of memory")
room = threading.Semaphore(slots)


def answer(exchange):
    with room:
        time.sleep(seconds)
    exchange.complete()


with _Server(("127.0.0.1", port), Exchange) as server:
    server.script, server.models_status, server.bodies, server.card = answer, 200, [], {}
    server.serve_forever()
