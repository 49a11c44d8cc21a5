"""One rewrite a file. Each changes the model in place and leaves its results as they were."""
