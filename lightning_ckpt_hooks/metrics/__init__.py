"""Logged values over all ranks: when they are reduced, and which monitors see them."""
