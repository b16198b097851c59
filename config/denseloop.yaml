# Every parameter of the detector node, at its default. Copy it, keep what you change,
# and pass it as params_file:= to the launch file, or as --config to `denseloop detect`.
# For several cameras, a topic becomes a list: image: [/front/image_raw, /rear/image_raw]
/**:
  ros__parameters:
    # The first camera's optical frame in the base frame: x y z roll pitch yaw, or x y z qx qy qz
    # qw. By default it is read from TF, or estimated from the camera's motion.
    camera_pose: ""

    # The odometry's random error in 1 m, in meters. (0.0001 to 10)
    translation_noise: 0.02

    # The same for its heading, in radians. (1e-05 to 1)
    rotation_noise: 0.01

    # default is the trained network, or whichever made the map, codebook or model. imagenet is the
    # untrained one, and paper the method as published. (default, imagenet, paper)
    preset: "default"

    # The least score of a loop. Lower finds more, less safely. May be set while the node runs.
    # (over 0 to 1)
    threshold: 0.5

    # Keyframes of silence after a loop. May be set while the node runs. (0 to 100,000)
    cooldown: 0

    # Where the network runs. Only auto falls back to the CPU. (auto, cpu, cuda, tensorrt)
    device: "auto"

    # The most CPU threads to use; 0 is all. (0 to 256)
    threads: 2

    # A network from denseloop train, local DenseNet-121 weights (.safetensors), or a backbone from
    # denseloop export (.onnx). By default, the preset's own.
    model: ""

    # A file from denseloop codebook. By default, the preset's own.
    codebook: ""

    # A map to localise against. It is never written.
    map: ""

    # A map to create or extend.
    save_map: ""

    # The most keyframes kept with no map file. (100 to 10,000,000)
    max_keyframes: 100000

    # This robot's name in loops and maps.
    robot: ""

    # A namespace that robots share, such as /fleet. Empty shares nothing.
    fleet: ""

    # Let peers fetch this robot's thumbnails along with its descriptions.
    share_thumbnails: false

    # The most hashes kept of each peer: the newest. (100 to 10,000,000)
    peer_keyframes: 100000

    # The frame of corrected poses.
    map_frame: "map"

    # By default, the odometry's frame_id.
    odom_frame: ""

    # By default, the odometry's child_frame_id.
    base_frame: ""

    # Also publish map to odom on TF.
    publish_tf: false

    # Seconds by which that transform is dated ahead on TF. (0 to 60)
    transform_tolerance: 1.0

    # The topic of each camera: images, compressed images or video.
    image: "image"

    # Depth aligned to each camera, for a loop's pose.
    depth: ""

    # The right image of each rectified stereo pair.
    right: ""

    # Each camera's calibration. By default, camera_info beside its image.
    camera_info: ""

    # The same for each right image.
    right_camera_info: ""

    # A topic of Odometry or stamped poses, /tf, or /tf:odom.base_link. It tells identical places
    # apart, and gives one calibrated camera its scale.
    odometry: ""

    # A Keyframe topic, read in place of image.
    keyframes: ""

    # Seconds by which depth or a right image may miss the stamp. (0 to 1)
    sync_tolerance: 0.02

    # How to subscribe. auto matches the publisher. (auto, reliable, best_effort)
    qos: "auto"

    # The most frames a second from each camera; 0 is no limit. (0 to 1,000)
    max_rate: 0.0

    # Queue every frame. By default the newest wins.
    lossless: false

    # Send the pose in the map to initialpose whenever it is found anew.
    initial_pose: false

    # Publish the occupancy grid of map, unless initial_pose is set.
    publish_grid: true

    # An HTML report to write when the node stops.
    report: ""
