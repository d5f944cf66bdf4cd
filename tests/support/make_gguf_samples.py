"""Makes gguf_samples.tar.xz with llama.cpp's converter, llama-quantize and llama-gguf-split.

    PYTHONPATH=tests python -m support.make_gguf_samples LLAMA_CPP_SOURCE

The two programs must be on the PATH; conda-forge's llama.cpp has them.
"""

import json
import runpy
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import sentencepiece
import transformers

from support.gguf_files import ARCHIVE, TEXTS, original
from support.models import TEMPLATE, VOCAB_SIZE, edit_json, save_tokenizer

LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
STRETCHED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
LONGROPE = {"rope_type": "longrope", "short_factor": [1 + i / 8 for i in range(8)], "long_factor": [*range(2, 10)]}
PHI3 = {key: value for key, value in LLAMA.items() if key != "head_dim"} | {"hidden_size": 64, "sliding_window": 40}
GEMMA = LLAMA | {"sliding_window": 40, "query_pre_attn_scalar": 16}
GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 64, "tie_word_embeddings": True}  # as K-quants need
BERT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}

# By name: the config's class and settings, the kind of tokenizer, and the converter's options.
SAMPLES = {
    "llama": ("Llama", LLAMA | {"rope_parameters": LLAMA3_ROPE}, "bpe", "f32"),
    "llama-joined": ("Llama", LLAMA | {"attention_bias": True, "mlp_bias": True}, "bpe", "f16 --fuse-qkv"),
    "mistral": ("Mistral", LLAMA | {"sliding_window": None}, "sentencepiece", "bf16"),
    "mixtral": ("Mixtral", LLAMA | {"num_local_experts": 4, "intermediate_size": 16}, "sentencepiece", "f16"),
    "qwen2": ("Qwen2", LLAMA | {"rope_parameters": {"rope_type": "yarn", **STRETCHED}}, "qwen2", "bf16"),
    "qwen3": ("Qwen3", LLAMA | {"tie_word_embeddings": True}, "bpe", "bf16"),
    "qwen3moe": ("Qwen3Moe", LLAMA | EXPERTS, "bpe", "bf16"),
    "gemma2": ("Gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}, "gemma", "bf16"),
    "gemma3": ("Gemma3Text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPES}, "gemma", "bf16"),
    "phi3": ("Phi3", PHI3 | {"original_max_position_embeddings": 64, "rope_parameters": LONGROPE}, "phi3", "f16"),
    "gpt2": ("GPT2", {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 128, "n_ctx": 128}, "bpe", "f16"),
    "bloom": ("Bloom", {"hidden_size": 48, "n_head": 3, "n_layer": 2}, "bpe", "f16"),
    "bert": ("Bert", BERT | {"max_position_embeddings": 128}, "wordpiece", "f16"),
    "mixed": ("Llama", WIDE, "bpe", "f32"),
    "experts": ("Qwen3Moe", WIDE | EXPERTS | {"num_hidden_layers": 1}, "bpe", "f32"),
}
MIXED_TYPES = {
    "attn_q": ("q4_k", "q3_k"),
    "attn_k": ("q5_k", "q4_1"),
    "attn_v": ("q6_k", "q5_1"),
    "attn_output": ("q4_0", "iq4_nl"),
    "ffn_gate": ("iq4_xs", "mxfp4"),
    "ffn_up": ("iq4_xs", "q2_k"),
    "ffn_down": ("q5_0", "q8_0"),
}


def save_sentencepiece(folder, kind):
    """Adds a control token and an ordinary one, in the way of the family's real tokenizer."""
    is_gemma = kind == "gemma"
    added = {"<end_of_turn>": True, "<b>": False} if is_gemma else {"<|end|>": True}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the other fox and the others say hello to the world"] * 3),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB_SIZE,
            byte_fallback=True,
            user_defined_symbols=list(added),
            add_dummy_prefix=not is_gemma,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    flags = {"normalized": False, "rstrip": kind == "phi3"}
    settings = {
        "tokenizer_class": "GemmaTokenizer" if is_gemma else "LlamaTokenizer",
        "add_bos_token": kind != "phi3",
        "legacy": False,
        "chat_template": TEMPLATE,
        "added_tokens_decoder": {
            3 + index: {"content": token, "special": special, **flags}
            for index, (token, special) in enumerate(added.items())
        },
    }
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": None, "mask_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | roles))


def save_wordpiece(folder):
    letters = sorted({*"".join(TEXTS[:3]).lower()} - {*" \t\r\n"})
    words = ["the", "quick", "hello", "##ld", "wor", "deja"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters), *words]
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')


def save_original(folder, config_name, settings, tokenizer):
    is_sentencepiece = tokenizer in ("sentencepiece", "gemma", "phi3")
    ids = {"bos_token_id": int(is_sentencepiece), "eos_token_id": 1 + is_sentencepiece, "pad_token_id": None}
    config = getattr(transformers, f"{config_name}Config")(vocab_size=VOCAB_SIZE, **ids, **settings)
    config.save_pretrained(folder)
    original(folder).save_pretrained(folder)
    if is_sentencepiece:
        save_sentencepiece(folder, tokenizer)
    elif tokenizer == "wordpiece":
        save_wordpiece(folder)
    else:
        save_tokenizer(folder)
    if tokenizer == "qwen2":  # transformers gives any Qwen2 the family's own pattern
        edit_json(folder / "tokenizer_config.json", unk_token="</s>", pad_token="</s>")
    if config_name == "Llama":
        edit_json(folder / "generation_config.json", do_sample=True, temperature=0.7, top_k=20)


def main(source, work):
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    convert = runpy.run_path(str(source / "convert_hf_to_gguf.py"))["main"]
    for name, (config_name, settings, tokenizer, options) in SAMPLES.items():
        save_original(work / name, config_name, settings, tokenizer)
        # The converter knows a pre-tokenizer only by the ids of a real vocabulary.
        pre = "qwen2" if tokenizer == "qwen2" else "gpt-2"
        sys.modules["conversion.base"].TextModel.get_vocab_base_pre = lambda *_, pre=pre: pre
        sys.argv = ["convert", str(work / name), "--outfile", str(work / f"{name}.gguf"), "--outtype", *options.split()]
        convert()
        (work / name / "model.safetensors").unlink()

    def run(*command):
        subprocess.run(command, cwd=work, check=True, capture_output=True)

    choices = [
        word
        for tensor, types in MIXED_TYPES.items()
        for layer, kind in enumerate(types)
        for word in ("--tensor-type", f"blk.{layer}.{tensor}.weight={kind}")
    ]
    run("llama-quantize", *choices, "mixed.gguf", "quantized.gguf", "Q4_K_M")
    (work / "quantized.gguf").replace(work / "mixed.gguf")
    run("llama-quantize", "experts.gguf", "quantized.gguf", "Q4_K_M")
    run("llama-gguf-split", "--split-max-tensors", "5", "quantized.gguf", "experts-Q4_K_M")
    for name in ("quantized.gguf", "experts.gguf"):
        (work / name).unlink()
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(work.iterdir()):
            archive.add(path, path.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
