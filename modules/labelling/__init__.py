"""Making labels: extract, suggest, propagate and accept."""
