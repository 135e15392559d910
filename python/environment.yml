# What the Python package's tests and the benchmarks against PyTorch need. `./dev` installs it into
# .dev/pytorch/environment when one of them first runs.
name: troupe-pytorch
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - torchvision=0.28
  - transformers=5.17
  - peft=0.18
  - accelerate=1
  - torchdata=0.11
  - numpy=2
  - safetensors=0
  - pytest=9
