"""A job's data fields, from files of any kind to examples that its model and its task take."""
