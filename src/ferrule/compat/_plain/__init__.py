"""What `compat.verbs` and `compat.libfabric` share: they differ in the header and the options."""
