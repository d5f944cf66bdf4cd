"""Spares Triton's interpreter work that changes no result, and that is most of its time."""

import dataclasses

from triton.runtime import interpreter

_patch_language, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_patched = set()  # the modules whose functions the running kernel has called


def _patch_once(function):
    """It would patch all of triton.language again for each tl.sum."""
    if function.__module__ in _patched:
        return None
    _patched.add(function.__module__)
    return _patch_language(function)


def _launch_anew(self, *arguments, **options):
    _patched.clear()
    return _launch(self, *arguments, **options)


def speed_up():
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_anew
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it asserts only when debugging
