"""The work of the commands other than `train`, `predict` and `export`: a file or folder each."""
