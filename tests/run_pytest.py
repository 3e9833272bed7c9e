"""The entry point of Bazel's test targets, each of which passes one test file."""

import os
import sys

import pytest

if __name__ == "__main__":
    report = [f"--junitxml={path}"] if (path := os.environ.get("XML_OUTPUT_FILE")) else []
    sys.exit(pytest.main(["-p", "no:cacheprovider", *report, *sys.argv[1:]]))
