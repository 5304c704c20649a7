"""From a checkpoint to labelled points."""
