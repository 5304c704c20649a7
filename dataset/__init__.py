"""From files to range images."""
