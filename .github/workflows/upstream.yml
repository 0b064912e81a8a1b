# What the tests cannot reach: real MSVC, the nvidia channel and the PyTorch indexes.
name: upstream
on:
  workflow_dispatch:
  schedule:
    - cron: "0 4 * * 1"
permissions:
  contents: read
jobs:
  compile:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-2022, recipe: windows-torch-2.9-cu128 }
          - { os: ubuntu-latest, recipe: torch-1.13-cu117 }
          - { os: ubuntu-latest, recipe: torch-2.1-cu118 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      PREFIX: ${{ github.workspace }}/../env
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: pip install .
      - name: Compile the probes
        run: provision create ${{ matrix.recipe }} --gpu 8.6 --prefix "$PREFIX"
      - name: Build and call a torch extension
        run: |
          provision build tests/data/twice --prefix "$PREFIX"
          provision run --prefix "$PREFIX" -- python -c "import torch, twice; assert twice.twice(torch.ones(1)) == 2"
