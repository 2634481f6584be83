"""The HTTP API and the console. Importing this package does not import FastAPI."""
