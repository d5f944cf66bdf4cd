"""A tiny target with a draft model and with heads in each published layout, and what the heads should draft."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from support.models import VOCAB_SIZE, save_llama

WIDTH, MLP, LAYERS, HEADS, KV_HEADS, HEAD = 96, 136, 6, 6, 2, 16
TAPS = (2, 3, 3)  # 2, half of the layers, and all but three
EAGLE_CONFIG = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": MLP, "vocab_size": VOCAB_SIZE}
EAGLE_CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
METHODS = {"draft": "draft", "medusa": "medusa", "medusa-original": "medusa"}
METHODS |= dict.fromkeys(("eagle", "eagle-two-layers", "eagle3", "eagle3-layers"), "eagle")


def weight(*shape):
    return 1 + 0.2 * torch.randn(shape) if len(shape) == 1 else 1.5 * torch.randn(shape) / shape[1] ** 0.5


def layer(name, inputs, norms):
    shapes = {"q": (HEADS * HEAD, inputs), "o": (WIDTH, HEADS * HEAD)} | dict.fromkeys("kv", (KV_HEADS * HEAD, inputs))
    shapes = {f"self_attn.{part}_proj": shape for part, shape in shapes.items()}
    shapes |= {"mlp.gate_proj": (MLP, WIDTH), "mlp.up_proj": (MLP, WIDTH), "mlp.down_proj": (WIDTH, MLP)}
    shapes |= dict.fromkeys(("post_attention_layernorm", *norms), (WIDTH,))
    return {f"{name}.{part}.weight": weight(*shape) for part, shape in shapes.items()}


def write(folder, config, tensors, file="model.safetensors"):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file.endswith("safetensors") else torch.save)(tensors, folder / file)


def save_all(root):
    """Returns the target as transformers has it. The draft model is the target with a little noise."""
    target = save_llama(root / "target", num_hidden_layers=LAYERS)
    save_llama(root / "draft", num_hidden_layers=LAYERS)
    tensors = load_file(root / "draft/model.safetensors")
    save_file(
        {name: each + 0.008 * torch.randn_like(each) for name, each in tensors.items()},
        root / "draft/model.safetensors",
    )

    eagle = {"fc.weight": weight(WIDTH, 2 * WIDTH)} | layer("layers.0", WIDTH, ())
    write(root / "eagle", EAGLE_CONFIG, eagle)
    more = {"fc.bias": weight(WIDTH), "embed_tokens.weight": weight(VOCAB_SIZE, WIDTH)}
    more |= layer("layers.1", WIDTH, ["input_layernorm"])
    write(root / "eagle-two-layers", EAGLE_CONFIG | {"num_hidden_layers": 2}, eagle | more, "pytorch_model.bin")
    for folder, name in (("eagle3", "midlayer"), ("eagle3-layers", "layers.0")):
        ids = torch.randperm(VOCAB_SIZE)[:250].sort().values
        own = {
            "fc.weight": weight(WIDTH, 3 * WIDTH),
            "norm.weight": weight(WIDTH),
            "lm_head.weight": weight(250, WIDTH),
        }
        own |= {"d2t": ids - torch.arange(250), "t2d": torch.isin(torch.arange(VOCAB_SIZE), ids)}
        own |= layer(name, 2 * WIDTH, ["input_layernorm", "hidden_norm"])
        write(root / folder, EAGLE_CONFIG | {"draft_vocab_size": 250}, own)

    medusa = {f"blocks.{h}.layers.{i}.weight": weight(WIDTH, WIDTH) for h in range(3) for i in range(2)}
    medusa |= {f"lm_heads.{h}.weight": weight(VOCAB_SIZE, WIDTH) for h in range(3)}
    write(root / "medusa", {"num_heads": 3, "num_hidden_layers": 2, "hidden_size": WIDTH}, medusa)
    shapes = {"0.linear.weight": (WIDTH, WIDTH), "0.linear.bias": (WIDTH,), "1.weight": (VOCAB_SIZE, WIDTH)}
    original = {f"{h}.{name}": weight(*shape) for h in range(5) for name, shape in shapes.items()}
    write(root / "medusa-original", {"medusa_num_heads": 2, "medusa_num_layers": 1}, original, "medusa_lm_head.pt")
    return target


def settings(root, name, **more):
    source = {"method": "ngram"} if name == "ngram" else {"method": METHODS[name], "model": str(root / name)}
    return {"speculative_config": source | {"adaptive": False} | more}


def tensors_of(folder):
    (file,) = (each for each in folder.iterdir() if each.suffix != ".json")
    tensors = load_file(file) if file.suffix == ".safetensors" else torch.load(file)
    return {name.replace("midlayer", "layers.0"): each for name, each in tensors.items()}


def norm(x, gain):
    return functional.rms_norm(x, (WIDTH,), gain, 1e-6)


def run_layer(w, name, x, residual):
    """Over a whole sequence, without a cache."""
    q, k, v = (
        (x @ w[f"{name}.self_attn.{part}_proj.weight"].T).unflatten(1, (-1, HEAD)).transpose(0, 1) for part in "qkv"
    )
    turns = torch.polar(torch.ones(1), torch.arange(len(x))[:, None] / 1e4 ** (torch.arange(0, HEAD, 2) / HEAD))
    q, k = (torch.cat([z.real, z.imag], 2) for z in (torch.complex(*each.chunk(2, 2)) * turns for each in (q, k)))
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    residual = residual + mixed.transpose(0, 1).flatten(1) @ w[f"{name}.self_attn.o_proj.weight"].T
    x = norm(residual, w[f"{name}.post_attention_layernorm.weight"])
    inner = functional.silu(x @ w[f"{name}.mlp.gate_proj.weight"].T) * (x @ w[f"{name}.mlp.up_proj.weight"].T)
    return residual + inner @ w[f"{name}.mlp.down_proj.weight"].T


@torch.no_grad()
def expected_drafts(target, w, tokens, count):
    """The greedy drafts after `tokens`, from the checkpoint's tensors `w` and transformers' hidden states."""
    hidden = [each[0] for each in target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states]
    if "fc.weight" not in w:
        return [medusa_draft(w, head, hidden[-1][-1]) for head in range(count)]
    is_three, tokens = "d2t" in w, tokens[1:]
    states = torch.cat([hidden[tap] for tap in TAPS], 1) @ w["fc.weight"].T if is_three else hidden[-1]
    for _ in range(count):
        embedded = w.get("embed_tokens.weight", target.model.embed_tokens.weight)[tokens]
        if is_three:
            x = [norm(embedded, w["layers.0.input_layernorm.weight"]), norm(states, w["layers.0.hidden_norm.weight"])]
            out = run_layer(w, "layers.0", torch.cat(x, 1), states)
            best = (w["lm_head.weight"] @ norm(out[-1], w["norm.weight"])).argmax()
            best += w["d2t"][best]
        else:
            x = functional.linear(torch.cat([embedded, states], 1), w["fc.weight"], w.get("fc.bias"))
            out = run_layer(w, "layers.0", x, x)
            if "layers.1.input_layernorm.weight" in w:
                out = run_layer(w, "layers.1", norm(out, w["layers.1.input_layernorm.weight"]), out)
            best = target.lm_head(out[-1]).argmax()
        tokens, states = [*tokens, int(best)], torch.cat([states, out[-1:]])
    return tokens[-count:]


def medusa_draft(w, head, x):
    if f"{head}.1.weight" in w:
        x = x + functional.silu(w[f"{head}.0.linear.weight"] @ x + w[f"{head}.0.linear.bias"])
        return int((w[f"{head}.1.weight"] @ x).argmax())
    for index in range(2):
        x = x + functional.silu(w[f"blocks.{head}.layers.{index}.weight"] @ x)
    return int((w[f"lm_heads.{head}.weight"] @ x).argmax())


def watch_drafts(llm):
    """Returns a list that gets each request's tokens and its drafts after them."""
    seen, add = [], llm.core.scheduler.add_drafts

    def watched(request, chunk, drafts):
        seen.append((list(request.tokens), list(drafts)))
        add(request, chunk, drafts)

    llm.core.scheduler.add_drafts = watched
    return seen
