"""Chats: from messages to a prompt, and from the model's reply back to a message.

conversation.py   what a caller sends
formats/          how models mark calls and reasoning, as data
parsing/          the streaming parser that reads a reply by that data
probing/          finds what a chat template can do, and its format, by rendering it
fitting/          rewrites the messages that a template would refuse or drop
template.py       renders the prompt, within the time that deadline.py allows
"""
