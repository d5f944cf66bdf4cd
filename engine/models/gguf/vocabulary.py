"""The tokens in a GGUF's header, with their kinds, their roles and the chat template."""

import functools
import re

from gguf import TokenType

from tune.engine.models.gguf.split_set import SplitSet

TOKENS = "tokenizer.ggml.tokens"

# The header's name for each token that a template can ask for, by transformers' name.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# The converter keeps just one of a model's end tokens, so llama.cpp knows the others by their spelling.
_END_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>"),
    *("<eos>", "<EOT>", "\u2581<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
}
_END_IF_CONTROL = "</s>"  # in Qwen's and Gemma's vocabularies it is a tag of HTML
_FILLER = re.compile(r"\[PAD\d+\]")  # the converter's name for a row of the embedding that has no token


class Vocabulary:
    """A file's tokens, by id. The arrays are decoded only when they are first needed."""

    def __init__(self, file: SplitSet) -> None:
        self.file = file
        self.size = file.array(TOKENS, of_strings=True).count

    @functools.cached_property
    def tokens(self) -> list[str]:
        """Leaves out the fillers at the end, as the original tokenizer does."""
        tokens = self.file.strings(TOKENS)
        while tokens and _FILLER.fullmatch(tokens[-1]):
            tokens.pop()
        return tokens

    @functools.cached_property
    def types(self) -> list[int]:
        """Each token's TokenType. An end token is a control token, whatever the file says."""
        types = list(self._stated_types)
        for token_id in self.end_ids:
            types[token_id] = TokenType.CONTROL
        return types[: len(self.tokens)]

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end an answer. The first is EOS."""
        stated = [self.id_of(role) for role in _END_ROLES]
        spelled = [
            token_id
            for token_id, token in enumerate(self.tokens)
            if token in _END_SPELLINGS
            or (token == _END_IF_CONTROL and self._stated_types[token_id] == TokenType.CONTROL)
        ]
        return [token_id for token_id in dict.fromkeys([*stated, *spelled]) if token_id is not None]

    @functools.cached_property
    def role_ids(self) -> dict[str, int]:
        """The ids of BOS and the like, by transformers' names for them."""
        found = {role: self.id_of(key) for role, key in _ROLES.items()}
        if found["bos"] is None:  # older BERT files have CLS under its own name
            found["bos"] = self.id_of("cls")
        return {role: token_id for role, token_id in found.items() if token_id is not None}

    def id_of(self, role: str) -> int | None:
        """Returns the token that the header gives a role. Some files write -1 for none, signed or not."""
        key = f"tokenizer.ggml.{role}_token_id"
        if self.file.metadata.get(key) in (None, -1, 0xFFFFFFFF):
            return None
        token_id = self.file.metadata.size(key, least=0, most=self.size - 1)
        return token_id if token_id < len(self.tokens) else None

    def ordinary_ids(self) -> dict[str, int]:
        """Returns the ids of the tokens that are neither added nor special."""
        return {
            token: token_id
            for token_id, token in enumerate(self.tokens)
            if self.types[token_id] in (TokenType.NORMAL, TokenType.BYTE)
        }

    def chat_template(self) -> str | dict[str, str] | None:
        """Returns the template; or, as transformers has them, several by name."""
        key = "tokenizer.chat_template"
        prefix = f"{key}."
        named = {
            name.removeprefix(prefix): self.file.text(name)
            for name in self.file.metadata.values
            if name.startswith(prefix) and name.removeprefix(prefix).isidentifier()
        }
        default = self.file.text(key, "")
        if not named:
            return default or None
        return named | {"default": default} if default else named

    @functools.cached_property
    def _stated_types(self) -> list[int]:
        key = "tokenizer.ggml.token_type"
        if self.file.metadata.get(key) is None:
            return [TokenType.NORMAL] * self.size
        return self.file.numbers(key, self.size)
