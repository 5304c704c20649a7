"""Plumbing that knows nothing about LiDAR: errors, files, text, devices and processes."""
