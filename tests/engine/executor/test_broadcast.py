import random

from tune.engine.executor.broadcast import Reader, Writer


def test_readers_get_their_messages_whole_however_far_they_lag(tmp_path):
    rng = random.Random(0)
    writer = Writer(3, str(tmp_path))
    readers = [Reader(writer.path, index) for index in range(3)]
    backlogs = [[], [], []]
    shared = 0
    for turn in range(3000):
        message = b"\x90" + rng.randbytes(rng.choice([0, 100, 5000, 300_000 * (turn % 50 == 0)]))
        wanted = rng.choice([[0, 1, 2], [2], []])
        sent = writer.put(message, wanted)
        shared += sent != message
        for index in wanted:
            backlogs[index].append((sent, message))
        for reader, backlog, read_chance in zip(readers, backlogs, (1, 0.5, 0.03), strict=True):
            while (backlog and rng.random() < read_chance) or len(backlog) > 200:
                sent, message = backlog.pop(0)
                assert reader.take(sent) == message
    assert 200 < shared < 2900  # some went through shared memory, and some whole over the socket
