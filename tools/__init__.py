"""Programs for those who build and ship the project. They are not part of the wheel."""
