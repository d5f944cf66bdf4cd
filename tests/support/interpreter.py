"""Spares Triton's interpreter work that changes no result, and that is most of its time."""

import dataclasses
import functools
import inspect

import triton.language as tl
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


@functools.cache
def _builtins_of(holder):
    return [(name, member) for name, member in inspect.getmembers(holder) if tl.core.is_builtin(member)]


def _patch_builtins(holder, builder, scope):
    for name, member in _builtins_of(holder):
        if getattr(holder, name) is member:
            interpreter._patch_attr(holder, name, member, builder, scope)


def _remembered(function, key):
    known = {}

    def look_up(*arguments):
        if (found := known.get(name := key(*arguments))) is None:
            found = known[name] = function(*arguments)
        return found

    return look_up


def _share_descriptions():
    """Each value, and each value's type, would work out its shape and size anew."""

    def fields_from(cls):
        initialise = cls.__init__
        return lambda *arguments: initialise(made := object.__new__(cls), *arguments) or vars(made)

    of_tensor = _remembered(fields_from(tl.tensor), lambda _, type: type.name)
    of_block = _remembered(fields_from(tl.block_type), lambda element, shape: (element.name, *map(int, shape)))

    def make_tensor(self, handle, type):
        self.__dict__ = {**of_tensor(None, type), "handle": handle}

    tl.tensor.__init__ = make_tensor
    tl.block_type.__init__ = lambda self, element_ty, shape: vars(self).update(of_block(element_ty, shape))
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda type: type.name)


def _skip_equal_shapes(semantic):
    broadcast = semantic.broadcast_impl_value
    semantic.broadcast_impl_value = lambda a, b: (a, b) if a.type.name == b.type.name else broadcast(a, b)


def speed_up():
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_anew
    interpreter._patch_builtin = _patch_builtins
    _share_descriptions()
    _skip_equal_shapes(interpreter.interpreter_semantic)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it asserts only when debugging
