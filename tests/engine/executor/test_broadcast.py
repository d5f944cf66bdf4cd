import random

from tune.engine.executor.broadcast import Reader, Writer


def test_readers_get_their_messages_whole_however_far_they_lag(tmp_path):
    generator, writer = random.Random(0), Writer(3, str(tmp_path))
    readers, lines, shared = [Reader(writer.path, index) for index in range(3)], [[], [], []], 0
    for turn in range(3000):
        message = b"\x90" + generator.randbytes(generator.choice([0, 100, 5000, 300_000 * (turn % 50 == 0)]))
        sent = writer.put(message, wanted := generator.choice([[0, 1, 2], [2], []]))
        shared += sent != message
        for index in wanted:
            lines[index].append((sent, message))
        for reader, line, keenness in zip(readers, lines, (1, 0.5, 0.03), strict=True):
            while (line and generator.random() < keenness) or len(line) > 200:
                sent, message = line.pop(0)
                assert reader.take(sent) == message
    assert 200 < shared < 2900  # both ways were taken
