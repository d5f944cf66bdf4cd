"""Tiny random checkpoints, saved by transformers.

torch and transformers take seconds to import, so they are imported only once a test needs a checkpoint.
"""

import json
import random

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 300
BOS, EOS = 0, 1
TEMPLATE = (
    "<s>{% for m in messages %}{% if m.content == '!' %}{{ raise_exception('no shouting') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def save_tokenizer(folder):
    """Byte-level, so most characters outside ASCII span tokens. It adds a BOS, and so does its template."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["the quick brown fox jumps over the lazy dog and says hello world again"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)


def save_llama(folder, max_shard_size="1GB", **changes):
    """The weights are large enough that a wrong mask, rope or norm changes the tokens."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**settings | changes)).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start as ones and biases as zeros
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    save_tokenizer(folder)
    return model


def save_llama_with_sentencepiece(folder):
    save_llama(folder, bos_token_id=1, eos_token_id=2)
    (folder / "tokenizer.json").unlink()
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the quick brown fox jumps over the lazy dog and says hello world again"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB_SIZE,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )


def edit_json(path, **changes):
    """None removes a key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def random_prompt(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(2, VOCAB_SIZE) for _ in range(length)]


def last_logits(llm, prompt):
    """Returns the engine's logits after a prompt."""
    from tune.engine import SamplingParams

    llm.generate(prompt, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
    return llm.core._executor._runner.sampler.logits[0].clone()
