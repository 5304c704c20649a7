"""Plumbing that knows nothing about LiDAR."""
