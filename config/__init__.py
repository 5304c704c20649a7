"""Schemas, loading and presets of the two YAML files."""
