"""Checks a finished answer against its schema, for the rules that the grammar could not enforce."""

import json
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import regex
from referencing import Registry

from tune.engine.protocol import Json

# For all answers of one prompt together, since the event loop waits meanwhile. A usual check takes a thousandth.
MAX_CHECK_S = 0.25
_FORMAT_CHECKER = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])  # that need no other library

_Keyword = Callable[[Any, Any, Any, Json], Iterator[jsonschema.ValidationError] | None]


class SchemaChecker:
    """Validates answers within one budget of time.

    A schema comes from a client, and may be made to take for ever. So each keyword looks at the clock, and the keywords
    that match patterns use an engine with a timeout. No reference is ever fetched.
    """

    def __init__(self) -> None:
        self._left_s = MAX_CHECK_S
        self._deadline = 0.0

    def fault_in(self, answer: str, schema: Json) -> str | None:
        """Returns what is wrong with some JSON text, if anything."""
        self._deadline = time.thread_time() + self._left_s
        try:
            error = next(self._validator(schema).iter_errors(json.loads(answer)), None)
        except TimeoutError:
            return f"checking it takes over {MAX_CHECK_S} s"
        except Exception as failure:  # the library raises all kinds for a malformed schema
            return f"it cannot be checked: {failure!s:.200}"
        finally:
            self._left_s = self._deadline - time.thread_time()
        return f"at {error.json_path:.200}, {error.message:.300}" if error else None

    def _validator(self, schema: Json) -> Any:
        # These two drafts differ in how they spell a tuple.
        has_prefix_items = '"prefixItems"' in json.dumps(schema)
        draft = jsonschema.Draft202012Validator if has_prefix_items else jsonschema.Draft201909Validator
        keywords: dict[str, Any] = dict(draft.VALIDATORS) | {
            "multipleOf": _multiple_of,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
        }
        if '"patternProperties"' in json.dumps(schema):
            keywords["unevaluatedProperties"] = self._unsupported
        timed = jsonschema.validators.extend(draft, {name: self._timed(check) for name, check in keywords.items()})
        return timed(_without_drafts(schema), registry=Registry(), format_checker=_FORMAT_CHECKER)

    def _timed(self, check: _Keyword) -> _Keyword:
        def timed(validator: Any, value: Any, instance: Any, schema: Json) -> Iterator[Any] | None:
            self._time_left_s()
            if instance is None and schema.get("nullable") is True:
                return None
            return check(validator, value, instance, schema)

        return timed

    def _time_left_s(self) -> float:
        left_s = self._deadline - time.thread_time()
        if left_s <= 0:
            raise TimeoutError
        return left_s

    def _matches(self, pattern: str, text: str) -> bool:
        return regex.search(pattern, text, timeout=self._time_left_s()) is not None

    def _pattern(self, _: Any, pattern: str, instance: Any, __: Json) -> Iterator[jsonschema.ValidationError]:
        if isinstance(instance, str) and not self._matches(pattern, instance):
            yield jsonschema.ValidationError(f"{instance!r:.100} does not match {pattern!r}")

    def _pattern_properties(self, validator: Any, schemas: Json, instance: Any, _: Json) -> Iterator[Any]:
        for name, value in instance.items() if isinstance(instance, dict) else ():
            for pattern, schema in schemas.items():
                if self._matches(pattern, name):
                    yield from validator.descend(value, schema, path=name)

    def _additional_properties(self, validator: Any, additional: Any, instance: Any, schema: Json) -> Iterator[Any]:
        for name, value in instance.items() if isinstance(instance, dict) else ():
            is_named = name in schema.get("properties", ())
            if not is_named and not any(self._matches(each, name) for each in schema.get("patternProperties", ())):
                yield from validator.descend(value, additional, path=name)

    def _unsupported(self, *_: Any) -> None:
        raise ValueError("unevaluatedProperties cannot be combined with patternProperties")


def _multiple_of(_: Any, step: Any, instance: Any, __: Json) -> Iterator[jsonschema.ValidationError]:
    """The library divides floats, to which 0.07 is no multiple of 0.01."""
    if type(instance) in (int, float) and Fraction(str(instance)) % Fraction(str(float(step))):
        yield jsonschema.ValidationError(f"{instance} is not a multiple of {step}")


def _without_drafts(node: Any) -> Any:
    """Removes each $schema, at which the library would switch to a validator of its own, without the clock."""
    if isinstance(node, dict):
        return {
            key: _without_drafts(value) for key, value in node.items() if key != "$schema" or type(value) is not str
        }
    return list(map(_without_drafts, node)) if isinstance(node, list) else node
