"""Networks, training and inference."""
