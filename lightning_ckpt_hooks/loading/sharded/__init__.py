"""What loading needs where each rank holds a part of the model."""
