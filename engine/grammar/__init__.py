"""Guided decoding, with llguidance.

The frontend simplifies JSON Schemas with schemas/, and writes a grammar with builder.py. Beside the core, compiler.py
has validator.py try it in another process, and then compiles it. matcher.py gives the core a token mask for each step.
reply_constraint.py starts a grammar only once a tool call begins, and ends reasoning that has used up its budget.
"""
