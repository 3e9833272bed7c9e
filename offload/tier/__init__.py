"""The tier below the prefix cache: what is handed to a `ChunkStore`, and how it comes back."""
