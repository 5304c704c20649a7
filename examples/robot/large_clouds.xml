<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS passes messages through 512 kB of shared memory, and a 64-beam cloud has several MB.
     With best effort, such a cloud is lost. This profile makes room for it. -->
<profiles xmlns="http://www.eprosima.com">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>roomy</transport_id>
      <type>SHM</type>
      <segment_size>16777216</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_clouds" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>roomy</transport_id>
      </userTransports>
    </rtps>
  </participant>
</profiles>
