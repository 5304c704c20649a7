"""Judging models: evaluate, compare and bench."""
