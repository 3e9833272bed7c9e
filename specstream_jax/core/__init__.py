"""The engine's data: options, requests, proposals, batches and results. Nothing here runs on a device."""
