"""Guided decoding, with llguidance.

The frontend writes a grammar with builder.py. Beside the core, compiler.py has validator.py try it in another process,
and then compiles it. matcher.py gives the core a token mask for each step.
"""
