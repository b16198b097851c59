<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS shares 512 KB by default. One image with its depth overflows that, and what is lost
     is sent again only three seconds later. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>images</transport_id>
      <type>SHM</type>
      <segment_size>33554432</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="images" is_default_profile="true">
    <rtps>
      <userTransports><transport_id>images</transport_id></userTransports>
    </rtps>
  </participant>
</profiles>
