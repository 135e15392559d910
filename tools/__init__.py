"""The scripts behind ./dev, which runs them inside its environment."""
