"""The workbench behind `fd-backends bench --ops`: each op's speed, and where there is most to gain.

It uses only version 1 of the contract, so it works on any released plugin.
"""
