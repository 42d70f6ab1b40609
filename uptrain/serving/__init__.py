"""What a model costs to serve: predicted by `plan`, and measured by `bench`."""
