# JAX, which `./dev bench` times beside PyTorch. `./dev` installs it into .dev/jax/environment.
name: troupe-jax
channels:
  - conda-forge
dependencies:
  - python=3.12
  - jax=0.10
  - jaxlib=0.10=cpu*
  - optax=0.2
