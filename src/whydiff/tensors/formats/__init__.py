"""One module for each family of files. Each returns records, and does not check them against the model."""
