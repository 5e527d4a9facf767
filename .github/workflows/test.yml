name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      CI: "true" # a test that lacks its browser, font or real model fails
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install fonts for the attention pictures # the runner already has Chrome
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --no-install-recommends fontconfig fonts-noto-core fonts-noto-cjk graphviz
      - run: make test
