"""The workbench behind `fd-backends bench --ops`: each op's speed, and where there is most to gain.

It calls a backend only through the contract, so it works on any.
"""
