"""Everything above the data: networks, training, prediction, export, scoring and the tools."""
