name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    name: Python ${{ matrix.python }}, jax ${{ matrix.jax || 'newest' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", jax: "0.10.2" }
          - { python: "3.12", jax: "0.11.2" }
          # Empty means the newest that pyproject.toml allows.
          - { python: "3.12", jax: "" }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          # A saved cache never changes, so a new model in the tests needs a new key.
          key: huggingface-smollm2-135m-360m
      - run: .ci/run
        env:
          PYTHON: python${{ matrix.python }}
          JAX: ${{ matrix.jax }}
