"""Tiny random rerankers and classifiers, with tokenizers that frame a pair as BERT's and RoBERTa's do."""

import torch
import transformers
from tokenizers import Tokenizer, processors

from support.families import save_family
from support.models import BOS, EOS

QUERY = "the quick brown fox"
DOCUMENTS = ["jumps over the lazy dog", "hello", "Ünïcode and 中文, too", "says hello world again " * 6]
PAIR_TEMPLATE = (
    "<s>{{ instruction | default('Judge.') }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[verdict]{% endif %}"
)
_PAIRS = {
    "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
    "roberta": ("<s> $A <s>", "<s> $A <s> <s> $B <s>"),
    "xlm-roberta": ("<s> $A <s>", "<s> $A <s> <s> $B <s>"),
}


def save_classifier(folder, family, num_labels=1, template=None, **changes):
    """Returns transformers' model. The tokenizer has only the chat template that is given."""
    model = save_family(
        folder, family, transformers.AutoModelForSequenceClassification, num_labels=num_labels, **changes
    )
    frame_pairs(folder, family, template)
    return model


def frame_pairs(folder, family, template=None):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    single, pair = _PAIRS.get(family, ("<s> $A", "<s> $A <s> $B"))
    special_tokens = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=special_tokens)
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="</s>", model_input_names=inputs
    )
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)


def logits_of(model, folder, texts, **options):
    """Runs each text, or each pair of texts, through transformers by itself."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return torch.cat([model(**tokenizer([each], return_tensors="pt", **options)).logits for each in texts])


def scores(llm, query=QUERY, documents=DOCUMENTS, **params):
    from tune.engine import ScoringParams

    outputs = llm.score(query, documents, pooling_params=ScoringParams(**params), use_tqdm=False)
    return torch.tensor([each.outputs.score for each in outputs])


def probs(llm, prompts, **params):
    from tune.engine import PoolingParams

    outputs = llm.classify(prompts, pooling_params=PoolingParams(**params), use_tqdm=False)
    return torch.tensor([each.outputs.probs for each in outputs])
