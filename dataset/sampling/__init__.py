"""Drawing training batches: the epoch plan, the loader, augmentation and mixing."""
