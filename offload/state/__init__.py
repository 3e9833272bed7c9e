"""The state of recurrent layers, which they keep in place of KV: its slots on the device, and its snapshots."""
