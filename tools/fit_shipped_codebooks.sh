#!/bin/sh
# Fits the codebooks in denseloop_ros/data again, on Debian 12, from photographs in its packages:
# Lomiri's wallpapers (Creative Commons) and OpenCV's samples (OpenCV's licence). None of them
# is in a scored stream. New codebooks change the fingerprint, so older maps no longer open.
set -eu
data=$(realpath "$(dirname "$0")/../denseloop_ros/data")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"
apt-get download lomiri-wallpapers-16.04=20.04.0-2 opencv-doc=4.6.0+dfsg-12
for package in *.deb; do dpkg -x "$package" .; done

mkdir photographs
cp usr/share/backgrounds/*.jpg photographs
rm photographs/umang_* photographs/analogpattern_*  # Drawings.
for name in aero1.jpg aero3.jpg aloeL.jpg basketball1.png blox.jpg board.jpg box_in_scene.png \
    building.jpg graf1.png home.jpg left.jpg left01.jpg leuvenA.jpg leuvenB.jpg \
    licenseplate_motion.jpg rubberwhale1.png stuff.jpg; do
  cp "usr/share/doc/opencv-doc/examples/data/$name" photographs
done

for preset in imagenet paper; do
  ${DENSELOOP:-denseloop} codebook photographs --preset $preset --threads 1 --output $preset.codebook
  mv $preset.codebook "$data"
done
