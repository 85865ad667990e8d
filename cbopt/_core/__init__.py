"""What all of cbopt shares: paths, trees, meshes, checks of arguments, and `step`."""
