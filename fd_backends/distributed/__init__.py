"""One model on several devices: a process for each rank, behind one `ModelRunner`."""
