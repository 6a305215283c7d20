# The tests on an installed ROS 2 Jazzy, with those for launch and rosbag2_py, which `make test`
# skips elsewhere; and the commands that need no ROS, on Windows and macOS.
# This workflow has not been run yet.
name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  jazzy:
    runs-on: ubuntu-24.04
    container: ros:jazzy
    timeout-minutes: 40
    env:
      ROS_AUTOMATIC_DISCOVERY_RANGE: LOCALHOST
      PYTEST_DISABLE_PLUGIN_AUTOLOAD: "1" # Jazzy's plugins were written for an older pytest.
    steps:
      - uses: actions/checkout@v4

      - name: Install venv
        run: apt-get update && apt-get install -y --no-install-recommends python3-venv

      - name: Build
        run: |
          . /opt/ros/jazzy/setup.bash
          make venv
          .venv/bin/python -m colcon build

      - name: Test
        # The real recordings are not in the repository. With CI=true their tests would fail.
        run: |
          . /opt/ros/jazzy/setup.bash
          CI=false .venv/bin/python -m colcon test --return-code-on-test-failure \
            --event-handlers console_direct+ --pytest-args -rs

      - name: Refuse any other skip
        run: |
          test -s build/sim2real_calib/pytest.xml
          if grep -o '<skipped[^>]*>[^<]*' build/sim2real_calib/pytest.xml |
            grep -v -e 'real recordings' -e "import 'jax'"; then
            exit 1
          fi

  commands:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install
        run: |
          python -m pip install --require-hashes -r requirements/uv.txt
          uv pip install --system --no-deps --require-hashes -r requirements/dev.txt
          uv pip install --system --no-deps --no-build-isolation --editable .

      - name: Test
        # As above, the test that needs the stored samples is skipped.
        run: CI=false python -m pytest -rs test/test_portability.py test/drift/test_history.py test/cli/test_history.py
