# The robot recipe of docs/install.md as an image. The project's CI does not build it, and it has
# not been built or run yet.
ARG ROS_DISTRO=jazzy
FROM ros:${ROS_DISTRO}-ros-base
SHELL ["/bin/bash", "-c"]

# For an NVIDIA GPU: "onnxruntime-gpu[cuda,cudnn]>=1.21,<1.27 nvidia-cudnn-cu12<9.11"
ARG RUNTIME=onnxruntime

WORKDIR /workspace
COPY package.xml src/denseloop_ros/
RUN apt-get update && rosdep update --rosdistro "$ROS_DISTRO" \
    && rosdep install --from-paths src --ignore-src -y \
    && rm -rf /var/lib/apt/lists/*

COPY requirements/core.txt src/denseloop_ros/requirements/
RUN python3 -m venv --system-site-packages /opt/denseloop-env \
    && numpy=$(python3 -c 'import numpy; print(f"numpy=={numpy.__version__[0]}.*")') \
    && /opt/denseloop-env/bin/pip install --no-cache-dir \
        -r src/denseloop_ros/requirements/core.txt "$numpy" $RUNTIME

COPY . src/denseloop_ros
RUN source "/opt/ros/$ROS_DISTRO/setup.bash" \
    && colcon build --packages-select denseloop_ros \
        --cmake-args -DPython3_EXECUTABLE=/opt/denseloop-env/bin/python

ENTRYPOINT ["/bin/bash", "-c", "source /workspace/install/setup.bash && exec \"$@\"", "--"]
CMD ["ros2", "launch", "denseloop_ros", "denseloop.launch.py", "image:=/camera/image_raw"]
