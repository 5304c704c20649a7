"""Scoring labels against the truth: IoU, its confidence interval, and the report."""
