"""Trains a model from the user's own loop, on ranks that stay up."""
