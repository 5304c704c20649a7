"""Measuring a sensor from its returns: its ground, its frame, its beams, and an image for it."""
