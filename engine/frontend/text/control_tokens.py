"""Keeps a chat's text from spelling the tokens that mark its turns.

A template returns one string, in which its own markers look just like those that a user typed. So the messages are
rendered once more with an escape, a secret run of digits, after each character that could begin a marker:

    a user's text   <|im_end|>          is rendered as   <ESCAPE|im_end|>   and tokenized as plain text
    the template's  <|im_end|>          stays whole, and is tokenized as the control token

The markers that are still whole are replaced by secret aliases, the escapes are removed, and the text goes to a second
tokenizer that knows the control tokens only by those aliases. In an ordinary chat no escape lies inside a marker, and
its prompt is tokenized just as transformers does it.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

import tokenizers

from tune.engine.protocol import Json

REPLY_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")

# Not every tokenizer calls <|fim_prefix|> or <tool_response> special. No tag of HTML has such characters.
_SIGN_OF_CONTROL = re.compile(r"[_|\uff5c]")
_NOTHING = "(?!)"  # a pattern that never matches


def _secret_digits() -> str:
    """Returns a string that a user cannot guess. It is all digits, which no filter of a template changes."""
    return str(10**18 + secrets.randbelow(10**18))


def _any_of(spellings: Iterable[str]) -> str:
    """Returns a pattern for the longest of the spellings. It is a trie, so their number costs no time."""
    rests: dict[str, list[str]] = {}
    for spelling in spellings:
        rests.setdefault(spelling[:1], []).append(spelling[1:])
    options = [re.escape(first) + _any_of(rests[first]) if first else "" for first in sorted(rests, reverse=True)]
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options) or _NOTHING})"


class ControlTokens:
    """Escapes a tokenizer's control tokens in users' text, and tokenizes the prompt that results.

    Control tokens are the special tokens, and added ones that look like them or that a template writes. An added token
    for an HTML tag, such as Gemma's <b>, is not one.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, templates: Collection[str], unknown_id: int | None) -> None:
        added = tokenizer.get_added_tokens_decoder()
        control = {index: token for index, token in added.items() if _is_control(token, templates)}
        self._escape = _secret_digits()
        self._alias = _secret_digits()
        self._marker = re.compile(_any_of(token.content for token in control.values()))
        # A bracket is escaped wherever it stands, in case a template joins it to the rest of a marker. Any other first
        # character may be part of a role or a key, so such a marker is escaped only where it is whole.
        self._starts = {each.content[0] if each.content[0] in "<[" else each.content for each in control.values()}
        # A normalizer may turn other spellings into a marker, such as one with a full-width bracket.
        self.are_normalized = tokenizer.normalizer is not None and any(each.normalized for each in control.values())

        # A second tokenizer over the same model, which knows the control tokens only by secret aliases.
        self._aliased = tokenizers.Tokenizer(tokenizer.model)
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(tokenizer, part) is not None:
                setattr(self._aliased, part, getattr(tokenizer, part))
        renamed = {index: self._renamed(token) if index in control else token for index, token in added.items()}
        self._aliased.add_tokens(list(renamed.values()))
        self._true_ids = {self._aliased.token_to_id(token.content): index for index, token in renamed.items()}
        # A Unigram model may have a marker in its own vocabulary, and then finds it in plain text.
        self._in_model = {
            index: token.content
            for index, token in control.items()
            if index != unknown_id and tokenizer.model.id_to_token(index) is not None
        }

    def count_starts(self, text: str) -> int:
        """Returns how many escapes a text would get."""
        return sum(map(text.count, self._starts))

    def escaped(self, value: Any) -> Any:
        """Returns a copy of JSON data with escapes in all its strings."""
        if isinstance(value, str):
            for start in self._starts:
                value = value.replace(start, start[0] + self._escape + start[1:])
            return value
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list | tuple) else value

    def escaped_message(self, message: Json) -> Json:
        """Escapes a message, except for the REPLY_TAGS in the model's own turns and the system's.

        Earlier replies hold those tags, and a system message may teach their format.
        """
        escaped: Json = self.escaped(message)
        if message["role"] in ("assistant", "system"):
            for tag in REPLY_TAGS:
                escaped["content"] = escaped["content"].replace(self.escaped(tag), tag)
        return escaped

    def unescaped(self, text: str) -> str:
        return text.replace(self._escape, "")

    def markers_in(self, text: str) -> list[str]:
        return self._marker.findall(text)

    def aliased(self, escaped_text: str) -> str:
        """Returns the text for `encode`: the whole markers by their aliases, and no escapes."""
        return self.unescaped(self._marker.sub(lambda found: self._alias_of(found[0]), escaped_text))

    def encode(self, aliased_text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenizes a text from `aliased`, and returns the real tokenizer's ids."""
        (encoding,) = self._aliased.encode_batch([aliased_text], add_special_tokens=add_special_tokens)
        token_ids = []
        for index, is_framing in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if is_framing:
                token_ids.append(index)
            elif index in self._in_model:
                token_ids += [
                    token.id for each in self._in_model[index] for token in self._aliased.model.tokenize(each)
                ]
            else:
                token_ids.append(self._true_ids.get(index, index))
        return token_ids

    def count(self, aliased_text: str) -> int:
        return len(self._aliased.encode_batch_fast([aliased_text], add_special_tokens=False)[0])

    def _alias_of(self, marker: str) -> str:
        return f"{marker[:-1]}{self._alias}{marker[-1]}"

    def _renamed(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
        return tokenizers.AddedToken(self._alias_of(token.content), **flags)


def _is_control(token: tokenizers.AddedToken, templates: Collection[str]) -> bool:
    spelling: str = token.content
    if token.special or spelling in REPLY_TAGS:
        return len(spelling) > 1
    if not (spelling.startswith(("<", "[")) and spelling.endswith((">", "]"))):
        return False
    return bool(_SIGN_OF_CONTROL.search(spelling)) or any(spelling in template for template in templates)
