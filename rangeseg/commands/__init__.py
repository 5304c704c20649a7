"""One function a command: flags in, one call out."""
