"""The APIs that clients speak, each as an adapter round one neutral generation. Nothing here needs a web server."""
