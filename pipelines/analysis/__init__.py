"""What the ops of a module compute, for every back end. Nothing here changes the module."""
