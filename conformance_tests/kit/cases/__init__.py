"""The inputs of the checks of single ops and of sampling."""
