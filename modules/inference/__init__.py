"""From a cloud to a class for each point: the pipeline, the back-projection, and labellers."""
