"""Chats: their messages, the template that makes a prompt of them, and the parser of replies."""
