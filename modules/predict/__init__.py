"""Using a stored model: the `predict` command, its outputs, and `Segmenter`."""
