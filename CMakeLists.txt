cmake_minimum_required(VERSION 3.16)
project(denseloop_ros)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(rosidl_default_generators REQUIRED)
set(message_packages builtin_interfaces geometry_msgs sensor_msgs std_msgs)
foreach(package ${message_packages})
  find_package(${package} REQUIRED)
endforeach()

file(GLOB interfaces CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" msg/*.msg srv/*.srv)
rosidl_generate_interfaces(${PROJECT_NAME} ${interfaces} DEPENDENCIES ${message_packages})

# The generated messages already made this Python package, so ours is laid over it.
install(DIRECTORY denseloop_ros/ DESTINATION "${PYTHON_INSTALL_DIR}/${PROJECT_NAME}"
  PATTERN __pycache__ EXCLUDE)

# Each executable names the Python that built it, so that it starts with no environment activated.
file(GLOB scripts CONFIGURE_DEPENDS scripts/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts})
foreach(script ${scripts})
  get_filename_component(name "${script}" NAME)
  file(READ "${script}" text)
  string(REPLACE "#!/usr/bin/env python3" "#!${Python3_EXECUTABLE}" text "${text}")
  file(WRITE "${PROJECT_BINARY_DIR}/staged/${name}" "${text}")
  file(COPY "${PROJECT_BINARY_DIR}/staged/${name}" DESTINATION "${PROJECT_BINARY_DIR}/scripts"
    FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ
      WORLD_EXECUTE)
  install(PROGRAMS "${PROJECT_BINARY_DIR}/scripts/${name}" DESTINATION lib/${PROJECT_NAME})
endforeach()

execute_process(COMMAND "${Python3_EXECUTABLE}" -c "import onnxruntime"
  RESULT_VARIABLE no_runtime OUTPUT_QUIET ERROR_QUIET)
if(no_runtime)
  message(WARNING "${Python3_EXECUTABLE} has no onnxruntime, so the node will not start. Activate "
    "the environment of docs/install.md, and build again with --cmake-clean-cache.")
endif()

install(DIRECTORY config launch DESTINATION share/${PROJECT_NAME} PATTERN __pycache__ EXCLUDE)
install(DIRECTORY include/ DESTINATION include/${PROJECT_NAME})

ament_export_dependencies(rosidl_default_runtime)
ament_package()
