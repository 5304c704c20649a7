"""The optimisers and the schedules of the learning rate."""
