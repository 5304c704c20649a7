"""Projecting a scan into a range image, and deriving the features of its pixels."""
