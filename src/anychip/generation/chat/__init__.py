"""Chats with tools and reasoning: from messages to a prompt and a grammar, and from tokens back to a message."""
