"""Learns what a chat template can do by rendering made-up chats, and never by searching its text."""
