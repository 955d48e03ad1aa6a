"""The output folder: the only link between training and reporting."""
