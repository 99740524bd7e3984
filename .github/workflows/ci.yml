name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: lint, python: "3.11" }
          - { target: docs, python: "3.11" }
          - { target: test-lightning-2.5, python: "3.10" }
          - { target: test, python: "3.12" }
          - { target: test-newest, python: "3.13" }
          - { target: test-data, python: "3.11" }
          - { target: test-trials, python: "3.11" }
          - { target: test-install, python: "3.11" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: make ${{ matrix.target }}

  other-systems:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install --editable ".[tensorboard]" psutil pytest pytest-timeout
      - run: python -m pytest -q "@.ci/tests-for-other-systems.txt"
