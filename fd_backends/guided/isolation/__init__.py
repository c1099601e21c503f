"""Child processes for the grammar work whose cost a request controls.

A thread would not do for it. Native code in a thread cannot be interrupted or given a memory limit,
and Python code in a thread takes the GIL from the thread that steps the engine.
"""
