"""The simulator that the model `starter` learns from, and its training."""
