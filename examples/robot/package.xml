<?xml version="1.0"?>
<package format="3">
  <name>rangeseg_ros</name>
  <version>0.3.0</version>
  <description>Labels, obstacles and objects from a model that rangeseg has exported.</description>
  <maintainer email="rangeseg@example.org">The rangeseg project</maintainer>
  <license>As the rangeseg project</license>

  <!-- It also needs onnxruntime, from pip. -->
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>launch_xml</exec_depend>
  <exec_depend>python3-numpy</exec_depend>
  <exec_depend>python3-scipy</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>visualization_msgs</exec_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
