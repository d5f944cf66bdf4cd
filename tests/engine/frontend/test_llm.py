import numpy as np
import pytest
from transformers import AutoTokenizer

from support.models import BOS
from tune.engine import EngineError, RequestError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


def test_every_form_of_a_prompt_gives_the_same_answer(make_llm, tiny):
    llm, ids = make_llm(), AutoTokenizer.from_pretrained(tiny).encode("hello world")
    forms = ["hello world", ids, np.array(ids), {"prompt": "hello world"}, {"prompt_token_ids": ids}]
    outputs = llm.generate(forms, GREEDY, use_tqdm=False) + [llm.generate(f, GREEDY, use_tqdm=False)[0] for f in forms]
    assert all(output.prompt_token_ids == ids and output.outputs == outputs[0].outputs for output in outputs)
    assert len({output.request_id for output in outputs}) == 10
    assert outputs[0].prompt == "hello world"
    assert llm.generate([], use_tqdm=False) == []
    assert llm.get_tokenizer().encode("hello world") == ids


def test_chat_has_one_bos_and_reads_text_parts_as_plain_content(make_llm, tiny):
    plain = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": ""}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}, {"role": "assistant", "content": None}]
    expected = AutoTokenizer.from_pretrained(tiny).apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    assert expected.count(BOS) == 1
    assert [output.prompt_token_ids for output in make_llm().chat([plain, parts], use_tqdm=False)] == [expected] * 2


def test_a_stop_string_ends_the_request_in_the_core(make_llm):
    llm, params = make_llm(), {"temperature": 0, "max_tokens": 200, "ignore_eos": True}
    text = llm.generate("hello", SamplingParams(**params), use_tqdm=False)[0].outputs[0].text
    stop = next(character for character in text[5:] if character.isalpha())
    output = llm.generate("hello", SamplingParams(**params, stop=stop), use_tqdm=False)[0].outputs[0]
    assert (output.text, output.finish_reason, output.stop_reason) == (text[: text.index(stop)], "stop", stop)


def test_sampling_params_can_be_changed_to_what_is_valid():
    params = SamplingParams()
    params.max_tokens = 3
    with pytest.raises(RequestError, match="top_p"):
        params.top_p = 2
    assert params.model_dump() == SamplingParams(max_tokens=3).model_dump()


def test_the_progress_bar_counts_prompts(make_llm, capsys):
    make_llm().generate(["a", "b", "c"], GREEDY)
    assert "3/3" in capsys.readouterr().err


def test_one_bad_prompt_keeps_all_from_running(make_llm):
    llm = make_llm()
    with pytest.raises(RequestError, match="prompt: 300 is not a token id"):
        llm.generate([[1], [300]])
    assert not llm.core.has_work


def test_the_engine_is_usable_after_an_interrupt_inside_a_step(make_llm, monkeypatch):
    llm = make_llm()
    expected = llm.generate("hello", GREEDY, use_tqdm=False)[0].outputs

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.core._executor, "sample", interrupt)
        llm.generate(["a", "b"], GREEDY, use_tqdm=False)
    assert llm.generate("hello", GREEDY, use_tqdm=False)[0].outputs == expected


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": -2},
        {"seed": 2**64},
        {"max_tokens": -1},
        {"max_tokens": 1.5},
        {"stop": [""]},
        {"stop": ["a"] * 65},
    ],
)
def test_bad_sampling_params_are_refused_by_name(params):
    with pytest.raises(RequestError, match=f"^{next(iter(params))}[.:]"):
        SamplingParams(**params)


def test_a_call_inside_a_loop_over_as_completed_is_refused_and_the_loop_goes_on(make_llm):
    llm = make_llm()
    params = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for count in (1, 5)]
    lengths = []
    for _, output in llm.as_completed([[3, 4], [5, 6]], params):
        lengths.append(len(output.outputs[0].token_ids))
        with pytest.raises(EngineError, match="still busy with `as_completed`"):
            llm.generate([[3]], params[0], use_tqdm=False)
    assert lengths == [1, 5] and llm.generate([[3]], params[0], use_tqdm=False)
