"""Consecutive scans: fusing their predictions, and carrying labels among them.

Lengths in this folder are metres of a street. `Levelling` enlarges a smaller scene to that size.
"""
