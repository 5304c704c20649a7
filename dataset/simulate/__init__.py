"""Simulated, labelled street scans."""
