"""Makes a classifier or a reranker of a model of any family.

Its head is that of the family's ForSequenceClassification class, or else two rows of a language model's own head.
"""

from dataclasses import replace
from typing import Literal

from tune.engine.errors import ConfigError
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.model import DenseSpec, ModelSpec, VerdictTokens
from tune.engine.protocol import Classifier

Activation = Literal["none", "sigmoid", "softmax"]

VERDICT_TOKENS_KEY = "classifier_from_token"  # vLLM's key in a config: [yes], or [no, yes]
_MOST_LABELS = 1 << 20
_BY_CLASS: dict[str, Activation] = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_BY_PROBLEM: dict[str, Activation] = {"regression": "none", "multi_label_classification": "sigmoid"}


def with_head(model: ModelSpec, config: HfConfig) -> ModelSpec:
    layout = model.classifier_layout
    labels = _labels(config)
    size = model.hidden_size
    inner = DenseSpec(inputs=size, outputs=size, bias=layout.bias, activation="tanh")
    last = DenseSpec(inputs=size, outputs=len(labels), bias=layout.bias)
    renames = [(rf"^{module}\.", f"dense.{index}.") for index, module in enumerate(layout.modules)]
    pad_token_id = config.section("text_config").get("pad_token_id", config.get("pad_token_id"))
    skips_padding = layout.pooling == "lasttoken" and model.is_causal and type(pad_token_id) is int
    classifier = Classifier(
        labels=labels,
        activation=_activation(config, len(labels)),
        pad_token_id=pad_token_id if skips_padding else None,
        has_token_types=model.embedding.token_types > 1,
    )
    return replace(
        model,
        has_head=False,
        dense=(*[inner] * (len(renames) - 1), last),
        classifier=classifier,
        names=replace(model.names, renames=(*renames, *model.names.renames)),
    )


def with_verdict_head(model: ModelSpec, config: HfConfig) -> ModelSpec:
    """Makes a reranker of a language model that was trained to answer yes or no."""
    named = config.items(VERDICT_TOKENS_KEY)
    if len(named) not in (1, 2) or any(type(each) not in (int, str) for each in named):
        config.refuse(f'its {VERDICT_TOKENS_KEY} must be one token or two, such as ["no", "yes"]')
    if len(named) == 2:
        config.require(method="from_2_way_softmax")  # vLLM's name for the difference of the two logits
        tokens = VerdictTokens(no=named[0], yes=named[1])
    else:
        tokens = VerdictTokens(yes=named[0])
    if not model.has_head or model.logits_cap:
        config.refuse(f"{VERDICT_TOKENS_KEY} needs a model that generates, and whose logits are not soft-capped")
    return replace(
        model,
        has_head=False,
        dense=(DenseSpec(inputs=model.hidden_size, outputs=1, bias=False),),
        classifier=Classifier(labels=("LABEL_0",), activation=_activation(config, num_labels=1)),
        verdict_tokens=tokens,
    )


def activation_named(class_path: object) -> Activation:
    """Reads an activation as sentence-transformers saves it, such as torch.nn.modules.linear.Identity."""
    module, _, name = str(class_path).rpartition(".")
    if not module.startswith("torch.") or name not in _BY_CLASS:
        raise ConfigError(
            f"the classifier's activation {class_path!r:.80} is not supported; supported: {', '.join(_BY_CLASS)}"
        )
    return _BY_CLASS[name]


def _labels(config: HfConfig) -> tuple[str, ...]:
    names = {str(index): name for index, name in config.section("id2label").values.items()}
    count = config.size("num_labels", len(names) or 2, most=_MOST_LABELS)
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def _activation(config: HfConfig, num_labels: int) -> Activation:
    older = config.get("sbert_ce_default_activation_function")
    if declared := config.section("sentence_transformers").get("activation_fn", older):
        return activation_named(declared)
    return _BY_PROBLEM.get(str(config.get("problem_type")), "sigmoid" if num_labels == 1 else "softmax")
