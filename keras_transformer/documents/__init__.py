"""Translating documents and folders, so that only their prose changes."""
