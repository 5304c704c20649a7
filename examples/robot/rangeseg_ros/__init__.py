"""A ROS 2 node for a model that rangeseg has exported. It needs neither torch nor rangeseg."""
