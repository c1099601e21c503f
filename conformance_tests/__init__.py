"""The conformance suite. docs/conformance.md says how to run it and read its reports."""
