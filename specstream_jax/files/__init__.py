"""Users' files: text and records as people save them, requests, and journals from which a run resumes."""
