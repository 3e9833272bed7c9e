"""The HTTP server. All but `options` needs the serve extra, and `cluster` the ray extra."""
