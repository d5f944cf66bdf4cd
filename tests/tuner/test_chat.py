import subprocess

from support.commands import TUNE, tune, up
from tune.engine import SamplingParams
from tune.tuner.report.terminal import escaped


def test_a_conversation_keeps_its_history_until_it_is_cleared(tiny, make_llm):
    llm, system = make_llm(), {"role": "system", "content": "Be brief."}

    def answer(*turns):
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        return llm.chat([system, *messages], SamplingParams(temperature=0, max_tokens=9))[0].outputs[0].text

    first = answer("hello")
    expected = "".join(f"{text}\n" for text in (first, answer("hello", first, "again"), answer("again")))
    with up(tiny, "cache.memory=16MiB"):
        command = [*TUNE, "chat", "--system", "Be brief.", "--temperature", "0", "--max-tokens", "9"]
        talk = subprocess.run(
            command, input="hello\nagain\n/clear\nagain\n/exit\nunread\n", capture_output=True, text=True
        )
        refused = tune("chat", "hello", "--max-tokens", 5000)
    assert (talk.returncode, escaped(talk.stdout)) == (0, escaped(expected))
    assert refused.returncode == 2 and "more than the context" in refused.stderr


def test_without_a_deployment_it_says_how_to_start_one():
    result = tune("chat", "hello")
    assert result.returncode == 2 and "tune up" in result.stderr
