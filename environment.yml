# From a clone: conda env create -f environment.yml
name: kelpiex
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - click>=8.2.1
  - cloudpickle>=3
  - cryptography>=43
  - dask-core>=2025.5.1
  - dask-jobqueue>=0.9
  - distributed>=2025.5.1
  - filelock>=3.30
  - h5netcdf>=1.6.1
  - h5py>=3.12.1
  - hypothesis>=6.120
  - jinja2>=3.1.4
  - lazy-loader>=0.4
  - matplotlib-base>=3.9.2
  - numba>=0.61.2
  - numpy>=2.0.2
  - pandas>=2.2.3
  - psutil>=6.1
  - pillow>=10.4
  - pyarrow>=17
  - pydantic>=2.9
  - pytest>=8.3
  - pytest-xdist>=3.6.1
  - python-xxhash>=3.5
  - scipy>=1.14.1
  - tqdm>=4.66.5
  - wcwidth>=0.6
  - xarray>=2025.4
  - zstandard>=0.23
  - pip
  - pip:
      - -e .
