name: Build

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install build twine
      # This builds the wheel from the source archive, and so checks that too.
      - run: python -m build
      - run: python -m twine check --strict dist/*
      - name: The tag names the version
        run: test -f "dist/lightning_ckpt_hooks-${GITHUB_REF_NAME#v}.tar.gz"
      - name: The wheel works outside the checkout
        run: |
          python -m pip install dist/*.whl
          cd "$RUNNER_TEMP"
          python -c "from lightning_ckpt_hooks import *"
          ckpt-hooks --help
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
