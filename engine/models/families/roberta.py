"""RoBERTa and XLM-RoBERTa: BERT, with positions that start after the padding token's id."""

from dataclasses import replace

from tune.engine.models.families import bert
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.model import ModelSpec

_RENAMES = ((r"^roberta\.", ""), (r"^lm_head\..*", ""))
_CLASSIFIER_MODULES = (r"classifier\.dense", r"classifier\.out_proj")


def read(config: HfConfig) -> ModelSpec:
    return read_xlm(config.with_defaults(vocab_size=50265))


def read_xlm(config: HfConfig) -> ModelSpec:
    model = bert.read(config)
    first_position = 1 + config.size("pad_token_id", 1, least=0, most=model.context_len - 2)
    return replace(
        model,
        context_len=model.context_len - first_position,
        embedding=replace(model.embedding, first_position=first_position),
        names=replace(model.names, renames=(*_RENAMES, *model.names.renames), spellings=bert.spellings("roberta")),
        classifier_layout=replace(model.classifier_layout, modules=_CLASSIFIER_MODULES),
    )
