# `make demo` and `make test` set up all that they need under .env/. See docs/development.md.

PYTHON ?= python3
# The release whose wheels are installed if no ROS 2 is sourced: jazzy or kilted.
ROS_WHEELS ?= jazzy
SUFFIX := $(filter-out -jazzy,-$(ROS_WHEELS))
export VENV ?= $(CURDIR)/.env/main$(SUFFIX)
export WORKSPACE ?= $(CURDIR)/.env/workspace$(SUFFIX)
OLDEST := $(CURDIR)/.env/oldest
UV := $(CURDIR)/.env/uv/bin/uv
PYTEST := -m pytest --quiet --timeout 300 --numprocesses auto --maxprocesses 4 --dist worksteal
COLCON = MAKEFLAGS=-j$(shell nproc) tools/in-ros colcon --log-level error --log-base $(WORKSPACE)/log build \
  --build-base $(WORKSPACE)/build --install-base $(WORKSPACE)/install \
  --cmake-args -Wno-dev -DPython3_EXECUTABLE=$(VENV)/bin/python
# Tests that need ROS or torch, and slow ones of logic that no library's version affects.
NOT_ON_OLDEST := test/ros test/training test/export test/fleet test/evaluate/test_report.py \
  test/slam_adapters/test_orb_slam_header.py test/slam_adapters/test_rtabmap_bridge.py \
  test/place_recognition/test_identical_rooms.py test/runtime/test_skip_policy.py \
  test/motion test/localization test/runtime/test_pose_tracker.py test/sim test/pose_graph/test_correct.py test/features/test_gpu_path.py \
  test/place_recognition/test_orientation.py test/place_recognition/test_detector.py \
  test/place_recognition/test_real_streams.py test/pose_graph/test_pose_graph.py

# uv installs no bytecode, so with this set each process that a test starts compiles all its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-core test-ros test-oldest build weights clean
.NOTPARALLEL:

demo: build
	tools/in-ros python -m denseloop_ros.nodes.demo $(if $(SOURCE),"$(SOURCE)")

test: lint test-core test-ros test-oldest

lint: $(VENV)/.tested
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

test-core: $(VENV)/.tested weights
	$(VENV)/bin/python $(PYTEST) --ignore test/ros

test-ros: $(VENV)/.pytest build $(WORKSPACE)/interfaces/test.built weights
	tools/in-ros python $(PYTEST) test/ros

# The oldest libraries have no wheels for newer Pythons. CI must have 3.10; others may not.
test-oldest: weights | $(UV)
	@if [ -n "$$CI" ] || PYENV_VERSION=3.10 $(UV) python find 3.10 >/dev/null 2>&1; then \
	  $(MAKE) --no-print-directory $(OLDEST)/.ready && \
	  env -u PYTHONPATH $(OLDEST)/bin/python $(PYTEST) $(NOT_ON_OLDEST:%=--ignore %); \
	else echo "Skipped the tests on the oldest libraries, because there is no Python 3.10."; fi

# CMake refuses an environment that lies inside the source tree, so it builds a copy.
build: $(VENV)/.ready $(WORKSPACE)/interfaces/demo.built
	@rm -rf "$(WORKSPACE)/src" && mkdir -p "$(WORKSPACE)/src"
	@cp -rp package.xml CMakeLists.txt denseloop_ros config include launch msg srv scripts $(WORKSPACE)/src
	@$(COLCON) --paths $(WORKSPACE)/src

# Other projects' interface packages, from our own definitions, where the real ones are absent.
$(WORKSPACE)/interfaces/demo.built: PACKAGES := tf2_msgs
$(WORKSPACE)/interfaces/test.built: PACKAGES := rtabmap_msgs ffmpeg_image_transport_msgs foxglove_msgs
$(WORKSPACE)/interfaces/%.built: $(wildcard tools/interfaces/*.in tools/interfaces/*/*/*) | $(VENV)/.ready
	@rm -rf "$(@D)/$*" && mkdir -p "$(@D)/$*"
	@set -e; for name in $(PACKAGES); do \
	  $(VENV)/bin/python -c "import $$name" 2>/dev/null && continue; \
	  cp -rp tools/interfaces/$$name "$(@D)/$*"; \
	  for file in package.xml CMakeLists.txt; do \
	    sed "s/@NAME@/$$name/" tools/interfaces/$$file.in > "$(@D)/$*/$$name/$$file"; \
	  done; \
	done
	@$(COLCON) --base-paths $(@D)/$*
	@touch $@

weights: $(VENV)/.ready
	@$(VENV)/bin/python -m denseloop_ros.cli fetch

clean:
	rm -rf .env out

$(UV):
	$(PYTHON) -m venv .env/uv
	.env/uv/bin/pip install --quiet uv

# The environment: on top of the sourced ROS 2, or with ROS 2 wheels of its own.
ifdef ROS_DISTRO
# uv cannot see what apt installed. pip can, and so keeps apt's NumPy and OpenCV.
NUMPY := $(shell $(PYTHON) -c 'import numpy; print("numpy==%s.*" % numpy.__version__[0])')
INSTALL := $(VENV)/bin/pip install --quiet '$(NUMPY)'
RUNTIME := $(if $(filter x86_64,$(shell uname -m)),onnxruntime-gpu,onnxruntime)

$(VENV)/.ready: requirements/core.txt
	$(PYTHON) -m venv --system-site-packages $(VENV)
	$(INSTALL) -r requirements/core.txt
	$(VENV)/bin/python -c 'import onnxruntime' 2>/dev/null || $(INSTALL) $(RUNTIME)
	touch $@
else
INSTALL := $(UV) pip install --quiet --python $(VENV)

$(VENV)/.ready: setup.py requirements/core.txt requirements/ros-$(ROS_WHEELS).txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(VENV)
	$(INSTALL) -r setup.py -r requirements/core.txt -r requirements/ros-$(ROS_WHEELS).txt
	@# Some of the wheels' CMake files name paths on the machine that built them.
	@grep -rlF '"/opt/python/' $(VENV)/share/*/cmake | xargs -r sed -i 's|"/opt/python/[^"]*"|""|g'
	touch $@
endif

$(VENV)/.pytest: $(VENV)/.ready requirements/test.txt
	$(INSTALL) -r requirements/test.txt
	touch $@

$(VENV)/.tested: $(VENV)/.pytest requirements/lint.txt requirements/torch.txt
	$(INSTALL) -r requirements/lint.txt -r requirements/torch.txt
	touch $@

$(OLDEST)/.ready: setup.py requirements/core.txt requirements/test.txt requirements/oldest.txt | $(UV)
	PYENV_VERSION=3.10 $(UV) venv --quiet --allow-existing --python 3.10 $(OLDEST)
	$(UV) pip install --quiet --python $(OLDEST) -r setup.py \
	  -r requirements/core.txt -r requirements/test.txt -r requirements/oldest.txt
	$(UV) pip install --quiet --python $(OLDEST) --no-deps cv-bridge
	touch $@
