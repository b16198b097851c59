from denseloop_ros.cli.main import main

main()
