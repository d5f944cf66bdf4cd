"""Fields of other servers that would change an answer, and so cannot be ignored as labels."""

from tune.engine.frontend.params.sampling_params import SamplingParams

Unsupported = dict[str, tuple[object, ...]]  # by field: the values that ask for nothing, which clients often send

_OF_OPENAI: Unsupported = {
    "audio": (),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prediction": (),
    "suffix": ("",),
    "web_search_options": (),
}
_OF_VLLM: Unsupported = {
    "chat_template": (),
    "early_stopping": (False,),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "multi_modal_data": ({},),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "spaces_between_special_tokens": (False, True),  # it has no effect on the tokenizers that can be loaded
    "structural_tag": (),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}
# Of llama.cpp, Ollama, SGLang, TGI, transformers and gateways.
_OF_OTHERS: Unsupported = {
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "mirostat_mode", "top_a"), (0,)),
    **dict.fromkeys(("xtc_probability", "no_repeat_ngram_size", "min_new_tokens", "smoothing_factor"), (0,)),
    **dict.fromkeys(("typical_p", "tfs_z", "tfs", "repeat_penalty", "num_beams", "guidance_scale"), (1,)),
    **dict.fromkeys(("grammar", "json_schema", "format", "regex", "ebnf", "lora_path"), ("",)),
    **dict.fromkeys(("max_new_tokens", "max_length", "n_predict", "num_predict", "max_output_tokens"), ()),
    **dict.fromkeys(("enable_thinking", "think", "thinking", "thinking_budget", "reasoning", "do_sample"), ()),
    **dict.fromkeys(("options", "parameters", "sampling_params", "extra_body"), ({},)),
    **dict.fromkeys(("stop_sequences", "images", "lora"), ([],)),
}
# Those that belong to another of our own routes.
_OF_OTHER_ROUTES: Unsupported = {
    **dict.fromkeys(("prompt", "messages", "input", "system", "instructions", "previous_response_id", "text"), ("",)),
    **dict.fromkeys(("tools", "documents"), ([],)),
    **dict.fromkeys(("response_format", "reasoning_effort", "guided_json", "guided_regex"), ()),
    **dict.fromkeys(("guided_choice", "guided_grammar"), ()),
    **{name: (field.default,) for name, field in SamplingParams.model_fields.items()},
}
# A route's own fields take precedence.
UNSUPPORTED_IN_GENERATION = _OF_OPENAI | _OF_VLLM | _OF_OTHERS | _OF_OTHER_ROUTES
