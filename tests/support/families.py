"""A tiny random checkpoint of each family, and adapters for them, saved by transformers and PEFT."""

import copy

import torch
import transformers

from support.models import BOS, EOS, VOCAB_SIZE, random_prompt, save_tokenizer

WINDOW, ORIGINAL = 40, 64
_TOKENS = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
_SIZES = {"hidden_size": 96, "intermediate_size": 72, "num_hidden_layers": 3, "num_attention_heads": 6}
_LLAMA = _SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 1024}
_STRETCHED = {"rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": ORIGINAL}
_GEMMA = _LLAMA | {"head_dim": 32, "sliding_window": WINDOW, "query_pre_attn_scalar": 24, "num_hidden_layers": 5}
_GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_GEMMA3 = _GEMMA | {"sliding_window_pattern": 3, "rope_parameters": _GEMMA3_ROPES}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1 + i / 8 for i in range(8)], "long_factor": [*range(2, 10)]}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [1]}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_GAINS_STORED_MINUS_1 = {"Gemma2", "Gemma3", "Gemma3Text"}

# By name: the class of the config, and its settings.
GENERATORS = {
    "llama, linear": ("Llama", _LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama, yarn": ("Llama", _LLAMA | {"rope_parameters": {"rope_type": "yarn", **_STRETCHED}}),
    "mistral": ("Mistral", _LLAMA | {"sliding_window": WINDOW}),
    "qwen2": ("Qwen2", _LLAMA | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen3": ("Qwen3", _LLAMA | {"head_dim": 48, "tie_word_embeddings": True}),
    "smollm3": (
        "SmolLM3",
        _LLAMA | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "gemma2": ("Gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("Gemma3Text", _GEMMA3),
    "gemma3 with vision": ("Gemma3", {"text_config": _GEMMA3 | _TOKENS, "vision_config": _VISION}),
    "phi3": ("Phi3", _LLAMA | {"original_max_position_embeddings": ORIGINAL, "rope_parameters": _LONGROPE}),
    "gpt2": ("GPT2", {"n_embd": 96, "n_head": 6, "n_layer": 3}),
    "bloom": ("Bloom", {"hidden_size": 96, "n_head": 6, "n_layer": 3}),
    "mixtral": ("Mixtral", _LLAMA | {"num_local_experts": 4, "sliding_window": WINDOW}),
    "qwen3_moe": ("Qwen3Moe", _LLAMA | _EXPERTS),
}
_ROBERTA = _SIZES | {"pad_token_id": 1, "max_position_embeddings": 514, "type_vocab_size": 1}
ENCODERS = {"bert": ("Bert", _SIZES), "roberta": ("Roberta", _ROBERTA), "xlm-roberta": ("XLMRoberta", _ROBERTA)}
FAMILIES = GENERATORS | ENCODERS


def save_family(folder, name, kind=None, **changes):
    """The weights are large enough that a wrong mask, rope or norm changes the logits. Returns transformers' model."""
    config_name, settings = FAMILIES[name]
    settings = copy.deepcopy(_TOKENS | settings | changes)
    config = getattr(transformers, f"{config_name}Config")(**settings)
    kind = kind or (transformers.AutoModel if name in ENCODERS else transformers.AutoModelForCausalLM)
    model = kind.from_config(config, attn_implementation="eager").eval()  # the others leave out the soft cap
    generator = torch.Generator().manual_seed(0)
    for each_name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and each_name.endswith("weight") and config_name not in _GAINS_STORED_MINUS_1
        parameter.data = is_gain + 0.15 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder, max_shard_size="300KB")
    save_tokenizer(folder)
    return model


def save_adapter(folder, model, seed, **settings):
    """Returns PEFT's model. `model` stays as it is."""
    import peft

    config = peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | settings)
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    adapted.save_pretrained(folder)
    return adapted


def scored(llm, prompts, new_tokens=4, **options):
    from tune.engine import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=5, prompt_logprobs=5)
    return llm.generate(prompts, params, use_tqdm=False, **options)


def worst_error(output, model):
    """Compares the five likeliest tokens, and the one that came, at every position of prompt and answer."""
    answer = output.outputs[0]
    with torch.no_grad():
        expected = model(torch.tensor([output.prompt_token_ids + answer.token_ids])).logits[0].log_softmax(1).tolist()
    positions = zip([*output.prompt_logprobs[1:], *answer.logprobs], expected[:-1], strict=True)
    return max(abs(got.logprob - row[token]) for found, row in positions for token, got in found.items())


def worst_of_prompts(llm, model, lengths=(70, 290)):
    outputs = scored(llm, [random_prompt(length, seed) for seed, length in enumerate(lengths)])
    return max(worst_error(output, model) for output in outputs)
