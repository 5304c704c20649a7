"""Where each scan of a drive was taken: read from a file or estimated, and always checked."""
