"""The flags of `vllm serve`, in terms of ours."""
