"""Errors, folders, safe writes and facts about the machine."""
