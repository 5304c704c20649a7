"""Measuring a sensor and its data: ground, mount, beams, image size, statistics and drift."""
