# From the root of the checkout: conda env create -f environment.yml
name: mbdg-repro
channels:
  - conda-forge
dependencies:
  - python>=3.11
  - beautifulsoup4>=4.13
  - filelock>=3.13
  - huggingface_hub>=1.2
  - ipykernel>=6.29
  - ipywidgets>=8.1
  - jinja2>=3.1
  - joblib>=1.3
  - jupyterlab>=4.1
  - matplotlib-base>=3.8
  - mlxtend>=0.23
  - nbclient>=0.10
  - nbformat>=5.10
  - numpy>=1.26
  - pandas>=2.2
  - papermill>=2.6
  - pillow>=10.1
  - platformdirs>=4
  - pyarrow>=15
  - pydantic>=2.7,<3
  - pytorch>=2.11,<3
  - pygments>=2.17
  - requests>=2.31
  - safetensors>=0.4.3
  - scikit-learn>=1.4
  - scipy>=1.12
  - seaborn>=0.13
  - submitit>=1.5.4
  - timm>=1.0.12
  - torchvision>=0.26
  - tqdm>=4.66
  - transformers>=5.5,<6
  - typer>=0.24
  - urllib3>=2.2
  # For `make test BIN=`
  - hatchling>=1.27
  - hypothesis>=6.100
  - mypy>=1.11
  - nbval>=0.11
  - psutil>=5.9
  - pytest>=8.4
  - pytest-xdist>=3.8
  - ruff>=0.8
  - pip
  - pip:
      - --editable .
      # The extra for ONNX. conda-forge's onnxscript is older than we allow.
      - onnx>=1.18
      - onnxruntime>=1.22
      - onnxscript>=0.6
