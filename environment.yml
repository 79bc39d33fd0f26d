# From the root of a checkout:  micromamba create -f environment.yml  (or: conda env create -f environment.yml)
name: nbkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13 # as on Kaggle and Colab
  - pytorch>=2.10 # a CUDA build where the solver finds an NVIDIA driver, else a CPU build
  - jupyterlab>=4
  - ipywidgets>=8
  - pip
  - pip:
      - --editable .
