"""Tool formats: how a model marks calls and reasoning. They are data, from which parser and grammar are made."""
