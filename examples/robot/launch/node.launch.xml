<launch>
  <arg name="model" description="the ONNX file that `rangeseg export` has written"/>
  <arg name="points" default="points" description="the sensor's topic"/>
  <arg name="parameters" default="$(find-pkg-share rangeseg_ros)/config/node.yaml"/>

  <!-- A sensor's driver that is included below gets this profile for large clouds too. -->
  <let name="profile" value="$(find-pkg-share rangeseg_ros)/large_clouds.xml"/>
  <set_env name="FASTDDS_DEFAULT_PROFILES_FILE" value="$(env FASTDDS_DEFAULT_PROFILES_FILE $(var profile))"/>
  <set_env name="FASTRTPS_DEFAULT_PROFILES_FILE" value="$(env FASTRTPS_DEFAULT_PROFILES_FILE $(var profile))"/>

  <node pkg="rangeseg_ros" exec="node" name="rangeseg" output="screen">
    <param from="$(var parameters)"/>
    <param name="model" value="$(var model)"/>
    <remap from="points" to="$(var points)"/>
  </node>
</launch>
