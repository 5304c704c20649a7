"""Runs the node without building its package.

python ros2_node.py --ros-args -p model:=model.onnx -r points:=/my/lidar
"""

from rangeseg_ros.node import main

if __name__ == "__main__":
    main()
