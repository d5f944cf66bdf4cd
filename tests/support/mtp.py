"""Tiny checkpoints with layers for multi-token prediction, and what those layers should draft."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from support.families import FAMILIES, save_family

WIDTH = 96
_ATTENTION = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
_SPARSE = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
# The published names of the token's norm, the state's norm, the projection and the final norm, and the layers' prefix.
_QWEN = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", "mtp.layers.")
_DEEPSEEK = (*(f"model.layers.3.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")), None)
_NEMOTRON = (
    *(f"mtp.layers.{name}" for name in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")),
    "mtp.layers.",
)
# By family: its names, and the settings of a model that has just the layers of an MTP module.
MTP_FAMILIES = {
    "qwen3_5": (_QWEN, _ATTENTION),
    "qwen3_5_moe": (_QWEN, {"text_config": FAMILIES["qwen3_5_moe"][1]["text_config"] | _ATTENTION}),
    "qwen3_next": (_QWEN, _ATTENTION | {"mlp_only_layers": []}),
    "deepseek_v3": (_DEEPSEEK, _SPARSE),
    "glm4_moe": (_DEEPSEEK, _SPARSE),
    "nemotron_h": (_NEMOTRON, {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"}),
}


def settings(**more):
    return {"speculative_config": {"method": "mtp", "adaptive": False} | more}


def read_tensors(folder):
    return {name: each.clone() for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def write_tensors(folder, tensors):
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors")


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


class MtpCheckpoint:
    """A target in `folder`, with an MTP module. That module's layers and final norm are a model of transformers."""

    def __init__(self, root, family):
        self.names, changes = MTP_FAMILIES[family]
        self.folder = root / "target"
        self.target = save_family(self.folder, family)
        self._layers = save_family(root / "layers", family, **changes).get_decoder()
        self._gain_offset = 1.0 if self.names is _QWEN else 0.0
        self._eps = 1e-6 if family.startswith(("qwen", "deepseek")) else 1e-5
        token_norm, state_norm, projection, final_norm, prefix = self.names
        tensors = read_tensors(self.folder)
        for name, tensor in read_tensors(root / "layers").items():
            if found := re.search(r"\blayers\.(\d)\.(.*)", name):
                tensors[f"{prefix}{found[1]}.{found[2]}" if prefix else f"model.layers.3.{found[2]}"] = tensor
            elif re.search(r"(model|backbone)\.norm(_f)?\.weight", name):
                tensors[f"{final_norm}.weight"] = tensor
        generator = torch.Generator().manual_seed(1)
        for name in (token_norm, state_norm):
            tensors[f"{name}.weight"] = 1 - self._gain_offset + 0.3 * torch.randn(WIDTH, generator=generator)
        tensors[f"{projection}.weight"] = 0.1 * torch.randn(WIDTH, 2 * WIDTH, generator=generator)
        if not prefix:
            tensors["model.layers.3.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors["model.layers.3.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        self.tensors = tensors
        self.prefix = "mtp." if prefix else "model.layers.3."  # of all the module's tensors
        write_tensors(self.folder, tensors)
        change_config(self.folder, num_nextn_predict_layers=1)

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        """Returns the logits from which each of the drafts after `tokens` is chosen, computed without a cache."""
        token_norm, state_norm, projection = (self.tensors[f"{name}.weight"] for name in self.names[:3])
        states = self.target.get_decoder()(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        logits = []
        for count in range(len(drafts)):
            embedded = self.target.get_input_embeddings().weight[tokens[1:] + drafts[:count]]
            x = torch.cat([self._norm(embedded, token_norm), self._norm(states, state_norm)], 1) @ projection.T
            last = self._layers(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1:]
            logits.append(self.target.lm_head(last)[0])
            states = torch.cat([states, last])
        return torch.stack(logits)

    def _norm(self, x, gains):
        return functional.rms_norm(x, (WIDTH,), gains + self._gain_offset, self._eps)


def watch_logits(llm):
    """Returns a list that gets each request's tokens, its drafts after them, and the logits of those."""
    proposer = llm.core._speculation.proposer
    heads = proposer._drafter._heads
    guess = heads.guess
    propose = proposer.propose
    rounds = []
    seen = []

    def watched_guess(*arguments):
        states, logits = guess(*arguments)
        rounds.append(iter(logits.clone()))
        return states, logits

    def watched_propose(wanted):
        rounds.clear()
        proposed = propose(wanted)
        for each, drafts in zip(wanted, proposed, strict=True):
            seen.append(
                (list(each.request.tokens), drafts, torch.stack([next(rows) for rows in rounds[: each.length]]))
            )
        return proposed

    heads.guess = watched_guess
    proposer.propose = watched_propose
    return seen
